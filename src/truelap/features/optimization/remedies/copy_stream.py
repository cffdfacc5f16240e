"""Copies to the GPU that neither wait for earlier kernels, nor run at pageable memory's speed.

Each source has been read when the call returns, so a program may overwrite it right afterwards.
"""

import ctypes
import inspect
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints
from truelap.features.optimization.remedies.thread_count import cores_for_this_process
from truelap.features.optimization.remedy import NO_GPU, Remedy, Survey
from truelap.introspect.patching import Function, Patches

_COPY_STREAM = 1  # the number of truelap's spare stream; 0 is for capturing
# Bytes. CUDA itself stages a smaller copy more cheaply, and a larger one is no batch, and would
# keep much memory pinned for good.
_SMALLEST_STAGED, _LARGEST_STAGED = 1 << 20, 1 << 29
_MOST_THREADS, _SMALLEST_PART = 8, 2 << 20  # more would not be faster; bytes that repay a wake-up
_AHEAD = 4  # large copies that may wait for their kernels, which bounds the memory that they hold


class _OnOwnStream:
    """A descriptor for `Tensor.to` or `.cuda`. PyTorch knows the originals by their identity."""

    def __init__(self, name: str) -> None:
        self.__name__, self._torch = name, pytorch.loaded()
        self._method = inspect.getattr_static(self._torch.Tensor, name)
        self._compilation = hookpoints.current_compilation_getter()
        self._earlier = deque[Any]()  # for each large copy, an event after the kernels before it
        for method in (_OnOwnStream.__get__, _OnOwnStream._copy):
            hookpoints.never_compile(method, nor_its_callees=True)

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        bound, torch = self._method.__get__(tensor, owner), self._torch
        if tensor is None or torch.compiler.is_dynamo_compiling() or self._compilation():
            return bound
        is_batch = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.requires_grad
        is_dense = is_batch and tensor.layout is torch.strided and not tensor.is_nested
        return partial(self._copy, tensor, bound) if is_dense and not tensor.is_quantized else bound

    def _copy(self, source: Any, bound: Function, /, *args: Any, **kwargs: Any) -> Any:
        cuda = self._torch.cuda
        if not (cuda.is_initialized() and self._goes_to_current_gpu(args, kwargs)):
            return bound(*args, **kwargs)
        is_pageable = not source.is_pinned()
        if source.nbytes < _SMALLEST_STAGED:
            return bound(*args, **kwargs | {"non_blocking": is_pageable})
        if is_pageable and source.nbytes <= _LARGEST_STAGED:
            staged = self._torch.empty_like(source, pin_memory=True)  # from PyTorch's pool
            fill(staged, source)
            bound, kwargs = self._method.__get__(staged), kwargs | {"non_blocking": True}
        usual = cuda.current_stream()
        self._earlier.append(usual.record_event())
        if len(self._earlier) > _AHEAD:
            self._earlier.popleft().synchronize()
        with cuda.stream(own := pytorch.spare_stream(cuda.current_device(), _COPY_STREAM)):
            copy = bound(*args, **kwargs)
        usual.wait_stream(own)
        copy.record_stream(usual)  # or the next copy could take its memory while kernels read it
        return copy

    def _goes_to_current_gpu(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        given = (
            args[0] if args else kwargs.get("device", "cuda" if self.__name__ == "cuda" else None)
        )
        # A copy that does not block may read what an earlier copy from the GPU is still writing.
        if kwargs.get("non_blocking") or len(args) > 1:
            return False
        if not isinstance(given, (str, int, self._torch.device)):
            return False
        device, cuda = self._torch.device(given), self._torch.cuda
        is_current = device.type == "cuda" and device.index in (None, cuda.current_device())
        return is_current and not cuda.is_current_stream_capturing()


def fill(target: Any, source: Any) -> None:
    """Copy on several threads. PyTorch's own would all wait for one whose core is busy."""
    if target.stride() != source.stride() or source.is_conj() or source.is_neg():
        target.copy_(source)
        return
    pool, threads = _copying_threads()
    size, to, of = source.nbytes, target.data_ptr(), source.data_ptr()
    part = max(_SMALLEST_PART, -(-size // threads))
    pieces = [(to + start, of + start, min(part, size - start)) for start in range(0, size, part)]
    others = [pool.submit(ctypes.memmove, *piece) for piece in pieces[1:]]
    try:
        ctypes.memmove(*pieces[0])
    finally:
        wait(others)


@cache
def _copying_threads() -> tuple[ThreadPoolExecutor, int]:
    threads = max(1, min(_MOST_THREADS, cores_for_this_process() // 2))
    return ThreadPoolExecutor(threads, "truelap-copy"), threads


@contextmanager
def _overlapping() -> Iterator[None]:
    with Patches() as patches:
        for name in ("to", "cuda"):
            patches.attribute(pytorch.loaded().Tensor, name, _OnOwnStream(name))
        yield


def _obstacles(survey: Survey) -> dict[str, bool]:
    return {
        NO_GPU: survey.device != "cuda",
        "it is for a script": not survey.is_script,
        "generate copies only its prompts": survey.generates,
    }


REMEDIES = [
    Remedy(
        "overlapped-copies",
        _obstacles,
        setting=lambda: _overlapping,
        mends=("transfer-bound",),
    )
]
