"""Telling from their names which kernels multiply float32 matrices without tensor cores."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_WITHOUT_TENSOR_CORES = re.compile(r"sgemm|scudnn|f32f32_f32f32_f32.*ffma")
_FIRST_WITH_TF32 = 8  # the major compute capability of Ampere
_WORTH_SAYING = 0.25  # share of a call or step; with less, TF32 would gain under a fifth


def slow_float32_share(
    kernels: Iterable[tuple[str, float]], step: float, gpus: Mapping[str, Mapping[str, Any]]
) -> float | None:
    """The share of `step` in such kernels, if it is large and the GPUs have TF32.

    `kernels` has each one's full name and seconds, and `gpus` is as in a result's environment.
    """
    majors = [int(str(gpu.get("capability", 0)).partition(".")[0]) for gpu in gpus.values()]
    slow = sum(time for name, time in kernels if _WITHOUT_TENSOR_CORES.search(name))
    has_tf32 = min(majors, default=0) >= _FIRST_WITH_TF32
    return min(1.0, slow / step) if has_tf32 and slow > _WORTH_SAYING * step > 0 else None
