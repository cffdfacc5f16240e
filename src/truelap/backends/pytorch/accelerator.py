"""PyTorch's other accelerators (ROCm, XPU, MPS): they can be waited for, but not traced."""

from typing import Any

from truelap.backends import pytorch
from truelap.backends.backend import Backend


class AcceleratorBackend(Backend):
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
