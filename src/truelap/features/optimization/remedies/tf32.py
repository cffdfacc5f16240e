"""Float32 matrix products on tensor cores, with inputs rounded to 10 bits."""

from collections.abc import Iterator
from contextlib import contextmanager

from truelap.backends.pytorch import float32_flags, loaded
from truelap.features.optimization.remedy import NO_GPU, Remedy, Survey


def _obstacles(survey: Survey) -> dict[str, bool]:
    return {
        NO_GPU: survey.device != "cuda",
        "this GPU has no TF32": not survey.has_bfloat16,  # both came with Ampere
        "it is on already": survey.uses_tf32,
        "nothing is computed in float32": survey.precision not in ("float32", "tf32"),
        "there are no matrix products": not survey.runs("mm", "matmul", "linear"),
    }


@contextmanager
def _allowed() -> Iterator[None]:
    before = float32_flags.read()
    loaded().set_float32_matmul_precision("high")
    try:
        yield
    finally:
        float32_flags.apply(before)


REMEDIES = [
    Remedy(
        "tf32",
        _obstacles,
        lambda _: ['torch.set_float32_matmul_precision("high")'],
        lambda: _allowed,
        is_flag=True,
        precision="tf32",
        after_graphs=True,
        mends=("device-bound",),
    )
]
