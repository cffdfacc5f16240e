"""What truelap asks of CuPy. It never imports or starts it."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from truelap.backends.cuda import driver


def current_stream(index: int) -> int | None:
    cupy = sys.modules.get("cupy")
    return int(cupy.cuda.get_current_stream(index).ptr) if cupy else None


def on_device(index: int) -> AbstractContextManager[object]:
    cupy = sys.modules.get("cupy")
    context: AbstractContextManager[object] = cupy.cuda.Device(index) if cupy else nullcontext()
    return context


def pool_bytes() -> int:
    cupy = sys.modules.get("cupy")
    # Asking the pool would start CUDA if the program has not.
    started = cupy and driver.current_context()
    return int(cupy.get_default_memory_pool().total_bytes()) if cupy and started else 0


def memory(value: Any) -> tuple[str, int, int] | None:
    """The device type, address and length in bytes of a contiguous CuPy array."""
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(value, cupy.ndarray) and value.size and value.flags.forc:
        return "cuda", value.data.ptr, value.nbytes
    return None
