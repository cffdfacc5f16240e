"""Measuring a GPU's ceilings with truelap's own kernels and cuBLAS, and keeping them on disk.

No framework takes part, so none of its flags, allocators or random numbers are touched. All data is
zero, which draws the least power and so keeps the clock highest: real data should be no faster.
"""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import byref, c_double, c_float, c_size_t, c_uint16, c_uint64, c_void_p
from dataclasses import asdict
from functools import partial
from pathlib import Path

from truelap.backends.cuda import driver, events, kernels
from truelap.backends.cuda.driver import Context, CudaError
from truelap.core.errors import Unavailable
from truelap.core.log import tolerating
from truelap.results.codec import decode
from truelap.system.environment import FLOAT16_SUMS, Ceilings
from truelap.system.writing import write_whole

_REVISION = 2  # in the saved files' names; it rises when more is measured, so they are made again
_THREADS = 256  # in a block, as truelap_read in kernels.ptx assumes
_BYTES_A_BLOCK = 32768  # that each block of truelap_read reads
_SMALLEST_BUFFER = 512 << 20  # bytes; far more than L2 holds, so that reads reach memory
_TRIES = 5  # timings of each kernel; the fastest counts, as noise only slows it
_LONG_ENOUGH = 1e-3  # seconds; matmuls grow until they take this long, which hides fixed costs
_COMPUTE_IN_FLOAT16 = 64  # cublas_api.h: CUBLAS_COMPUTE_16F
_FLOAT16_ONE = 0x3C00  # the bits of 1.0, as ctypes has no such type
_CLEARLY_FASTER = 1.25  # times; float16 sums are up to twice as fast on GeForce cards
# For each dtype: cuBLAS's data type, its compute type, and the bytes in an element.
_MATMULS = {
    "float64": (1, 70, 8),
    "tf32": (0, 77, 4),
    "float16": (2, 68, 2),
    "bfloat16": (14, 68, 2),
    FLOAT16_SUMS: (2, _COMPUTE_IN_FLOAT16, 2),
}

_BestTime = Callable[[Callable[[], object]], float]


def measure(context: Context) -> Ceilings:
    card = driver.properties(context.index)
    size = max(_SMALLEST_BUFFER, 8 * card.l2_bytes)
    with context, ExitStack() as cleanup:
        try:
            buffer = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(size))
        except CudaError:
            reason = f"measuring ceilings needs {size >> 20} MiB of free GPU memory"
            raise Unavailable(reason) from None
        cleanup.callback(driver.release, context, "cuMemFree_v2", buffer)
        best = partial(_best_time, context, events.Stopwatch(context, 0, cleanup))
        kernel = partial(kernels.Launch, context, threads=_THREADS)

        def read(span: int, total: int) -> float:
            blocks = total // _BYTES_A_BLOCK
            return total / best(kernel(kernels.READ, buffer, span // _BYTES_A_BLOCK, blocks=blocks))

        clear = partial(driver.call, "cuMemsetD8_v2", c_uint64(buffer), 0, c_size_t(size))
        write = size / best(clear)
        blocks, rounds = 32 * card.multiprocessors, 2048
        multiply_add = kernel(kernels.MULTIPLY_ADD, buffer, rounds, blocks=blocks)
        float32 = 32 * rounds * blocks * _THREADS / best(multiply_add)
        return Ceilings(
            memory=max(write, read(size, 4 * size)),
            l2=read(card.l2_bytes // 4, 4 * size),
            flops={"float32": float32, **_matmul_rates(buffer, size, best)},
        )


def _best_time(context: Context, pair: events.Stopwatch, launch: Callable[[], object]) -> float:
    readings = []
    for _ in range(_TRIES):
        launch()  # keeps the GPU busy while the timed one is queued
        pair.start()
        launch()
        pair.stop()
        context.synchronize()
        readings.append(pair.elapsed())
    return min(readings)


def _matmul_rates(buffer: int, size: int, best: _BestTime) -> dict[str, float]:
    """FLOP/s by dtype. Empty without cuBLAS, as only NVIDIA's kernels fill the tensor cores."""
    try:
        cublas = driver.nvidia_library("cublas")
    except OSError:
        return {}
    handle = c_void_p()
    if cublas.cublasCreate_v2(byref(handle)):
        return {}

    def multiply(side: int, data: int, compute: int, element: int) -> None:
        scalar = c_double if element == 8 else c_float
        one = byref(c_uint16(_FLOAT16_ONE) if compute == _COMPUTE_IN_FLOAT16 else scalar(1))
        zero = byref(scalar(0))
        factor, product = (c_void_p(buffer), data, side), (c_void_p(buffer + size // 2), data, side)
        layout = 1, 0, side, side, side  # the first factor transposed, as is fastest
        if cublas.cublasGemmEx(handle, *layout, one, *factor, *factor, zero, *product, compute, -1):
            raise CudaError("this GPU lacks the dtype")

    rates: dict[str, float] = {}
    try:
        for dtype, (data, compute, element) in _MATMULS.items():
            side, seconds = 1024, 0.0
            with suppress(CudaError):
                while seconds < _LONG_ENOUGH and side * side * element <= size // 2:
                    seconds = best(partial(multiply, side, data, compute, element))
                    rates[dtype] = max(rates.get(dtype, 0.0), 2 * side**3 / seconds)
                    side *= 2
    finally:
        cublas.cublasDestroy_v2(handle)
    if rates.get(FLOAT16_SUMS, 0.0) < _CLEARLY_FASTER * rates.get("float16", 0.0):
        rates.pop(FLOAT16_SUMS, None)
    return rates


def read_saved(key: str) -> Ceilings | None:
    """A GPU's saved ceilings; None if there is no usable file, so that they are measured again."""
    try:
        found: Ceilings = decode(Ceilings, json.loads(_path(key).read_bytes()), "ceilings")
    except (OSError, ValueError, RuntimeError):
        return None
    return found if all([found.memory, found.l2, found.flops, *found.flops.values()]) else None


def save(key: str, ceilings: Ceilings) -> None:
    with tolerating("saving the ceilings", OSError, RuntimeError):  # a read-only home, or none
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(asdict(ceilings)).encode())


def _path(key: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "truelap", f"{key}-{_REVISION}.json")
