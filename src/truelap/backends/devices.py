"""Finding the devices that a program uses, and the one that its user names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from truelap.backends import cupy, pytorch
from truelap.backends.backend import Backend
from truelap.backends.cuda import driver
from truelap.backends.cuda.nvidia import CudaBackend


class AcceleratorBackend(Backend):
    """PyTorch's other accelerators (ROCm, XPU, MPS): they can be waited for, but not traced."""

    asynchronous = True

    def __init__(self, kind: str, indices: list[int]) -> None:
        self._kind, self._indices = kind, indices

    def gpus(self) -> dict[str, dict[str, Any]]:
        return {f"{self._kind}:{i}": {"name": f"{self._kind}:{i}"} for i in self._indices}

    def wait(self) -> None:
        for index in self._indices:
            pytorch.synchronize(index)

    def flush_cache(self) -> None:
        raise ValueError(f'cache="cold" needs an NVIDIA GPU or the CPU, not {self._kind}')


def in_use(device: str | None = None) -> Backend:
    """The backend for whatever the program has started so far. It starts nothing itself."""
    if device == "cpu":
        return Backend()
    if contexts := driver.active_contexts():
        return CudaBackend(contexts)
    if (kind := pytorch.other_accelerator()) and (indices := pytorch.accelerators_in_use(kind)):
        return AcceleratorBackend(kind, indices)
    return Backend()


def resolve(device: object) -> str | None:
    """The name ("cpu", "cuda", "cuda:1") of a device that exists, from any usual spelling."""
    if device is None:
        return None
    kind, index = _parse(device)
    if kind == "cpu":
        return kind
    if kind == pytorch.other_accelerator():
        count = pytorch.accelerator_count()
    else:
        count = driver.start() if kind == "cuda" else 0
    name = kind if index is None else f"{kind}:{index}"
    if (index or 0) >= count:
        present = ", ".join(["cpu", *(f"{kind}:{i}" for i in range(count))])
        raise ValueError(f"there is no device {name!r} here, only {present}")
    return name


def _parse(device: object) -> tuple[str, int | None]:
    # CuPy's and JAX's device objects have an id; str() of PyTorch's is its name.
    text = str(device)
    if hasattr(device, "id"):
        text = f"{getattr(device, 'platform', 'cuda')}:{device.id}"
    found = re.fullmatch(r"([a-z]+)?(?:(?(1):)([0-9]{1,6}))?", text.strip().lower())
    if not found or not found[0]:
        raise ValueError(f"device should look like 'cpu', 'cuda' or 'cuda:1', not {device!r}")
    kind = "cuda" if found[1] in (None, "gpu") else found[1]
    return kind, None if found[2] is None else int(found[2])


def index_of(device: str) -> int:
    """The number in a device's name, such as 1 for "cuda:1"."""
    return int(device.partition(":")[2])


def every_gpu() -> list[str]:
    """The names of all visible GPUs. Asking initialises the driver."""
    if kind := pytorch.other_accelerator():
        return [f"{kind}:{index}" for index in range(pytorch.accelerator_count())]
    return [f"cuda:{index}" for index in range(driver.start())]


def current() -> str | None:
    """The NVIDIA GPU that this thread is using, if any."""
    context = driver.current_context()
    return context.device if context else None


@contextmanager
def made_current(device: str | None) -> Iterator[None]:
    """Make a numbered GPU the one that "cuda" means to PyTorch and CuPy."""
    kind, _, index = (device or "").partition(":")
    if kind != "cuda" or not index:
        yield
        return
    with pytorch.on_device(int(index)), cupy.on_device(int(index)):
        yield
