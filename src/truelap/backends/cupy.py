"""What truelap asks of CuPy. Nothing here imports CuPy or starts CUDA."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

from truelap.backends.cuda import driver

COMPILERS = ("cupy.cuda.compiler:_compile_module_with_cache",)  # where CuPy compiles kernels


def current_stream(index: int) -> int | None:
    if not (cupy := sys.modules.get("cupy")):
        return None
    try:
        return int(cupy.cuda.get_current_stream(index).ptr)
    except TypeError:  # CuPy 12 tells only the current device's stream
        with cupy.cuda.Device(index):
            return int(cupy.cuda.get_current_stream().ptr)


def on_device(index: int) -> AbstractContextManager[object]:
    cupy = sys.modules.get("cupy")
    context: AbstractContextManager[object] = cupy.cuda.Device(index) if cupy else nullcontext()
    return context


def use_new_stream(index: int, shared: int | None) -> int | None:
    """Make PyTorch's `shared` stream current for CuPy in this thread; a new one if that is None."""
    if not (cupy := sys.modules.get("cupy")):
        return shared
    with cupy.cuda.Device(index):
        if shared is None:
            stream = cupy.cuda.Stream(non_blocking=True)
        elif hasattr(cupy.cuda.Stream, "from_external"):  # from CuPy 14 on
            foreign = SimpleNamespace(__cuda_stream__=lambda: (0, shared))
            stream = cupy.cuda.Stream.from_external(foreign)
        else:
            stream = cupy.cuda.ExternalStream(shared, index)
        stream.use()
    return int(stream.ptr)


def _pool() -> Any:
    cupy = sys.modules.get("cupy")
    # Asking the pool would start CUDA if the program has not.
    return cupy.get_default_memory_pool() if cupy and driver.current_context() else None


def release_pool() -> None:
    with suppress(RuntimeError):  # after a fault on the GPU
        if pool := _pool():
            pool.free_all_blocks()


def bytes_in_use() -> int:
    return int(pool.used_bytes()) if (pool := _pool()) else 0


def pool_bytes() -> int:
    return int(pool.total_bytes()) if (pool := _pool()) else 0


@contextmanager
def watching_memory(index: int) -> Iterator[tuple[int, list[int]] | None]:
    """Yield the bytes that CuPy has in use, and a list that gets each change to that number."""
    if not (pool := _pool()):
        yield None
        return
    changes: list[int] = []

    def note(sign: int) -> Callable[..., None]:
        return lambda _, device_id, mem_size, **__: changes.append(
            sign * mem_size if device_id == index else 0
        )

    hooks = {"name": "truelap", "malloc_postprocess": note(1), "free_postprocess": note(-1)}
    with on_device(index):
        held = pool.used_bytes()
    with type("Watch", (sys.modules["cupy"].cuda.MemoryHook,), hooks)():
        yield held, changes


def memory(value: Any) -> tuple[str, int, int] | None:
    """The device type, address and length in bytes of a contiguous CuPy array."""
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(value, cupy.ndarray) and value.size and value.flags.forc:
        return "cuda", value.data.ptr, value.nbytes
    return None
