"""Telling from their names which kernels multiply float32 matrices without tensor cores."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from truelap.trace.kernel_table import Kernel

# Only the libraries' kernels, as no setting changes a user's own. "sgemm" and "scudnn" alone do not
# show float32: they also name kernels that widen 16-bit inputs.
_WITHOUT_TENSOR_CORES = re.compile(
    r"(volta|turing|ampere)_(sgemm|scudnn)_(?!fp16|bf16)"  # cuBLAS's and cuDNN's older kernels
    r"|\bsgemm_(largek|32x32x32)|magma_sgemmEx_kernel<float, float,"  # cuBLAS, for odd shapes
    r"|cutlass\w*_simt_sgemm_(?!b?f16)"  # CUTLASS's, within cuBLAS
    r"|_f32f32_f32f32_f32_\w*ffma"  # the types of inputs, products and sums, then the instruction
    r"|(convolve_sgemm|dgrad_engine|wgrad_alg\d_engine\w*)<float\b"  # cuDNN's fallbacks
)
_FIRST_WITH_TF32 = 8  # the major compute capability of Ampere
_WORTH_SAYING = 0.25  # share of a call or step; with less, TF32 would gain under a fifth


@lru_cache(maxsize=4096)
def lacks_tensor_cores(name: str) -> bool:
    return bool(_WITHOUT_TENSOR_CORES.search(name))


def slow_float32_share(
    kernels: Iterable[tuple[str, float]], step: float, gpus: Mapping[str, Mapping[str, Any]]
) -> float | None:
    """The share of `step` in such kernels, if it is large and the GPUs have TF32.

    `kernels` has each one's full name and seconds, and `gpus` is as in a result's environment.
    """
    majors = [int(str(gpu.get("capability", 0)).partition(".")[0]) for gpu in gpus.values()]
    slow = sum(time for name, time in kernels if lacks_tensor_cores(name))
    has_tf32 = min(majors, default=0) >= _FIRST_WITH_TF32
    return min(1.0, slow / step) if has_tf32 and slow > _WORTH_SAYING * step > 0 else None


def on_busiest_gpu(kernels: Sequence[Kernel]) -> list[tuple[str, float]]:
    """One GPU's kernels for `slow_float32_share`, since several GPUs work at the same time."""
    by_gpu = defaultdict(list)
    for kernel in kernels:
        by_gpu[kernel.device].append((kernel.full_name, kernel.time))
    return max(by_gpu.values(), key=lambda own: sum(time for _, time in own), default=[])
