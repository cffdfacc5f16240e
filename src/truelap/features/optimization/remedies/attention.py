"""Another back end for scaled_dot_product_attention, by turning off those that it prefers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from truelap.backends.pytorch import loaded
from truelap.features.optimization.remedies.switches import switched
from truelap.features.optimization.remedy import NO_GPU, Remedy, Survey


@contextmanager
def _without(backends: tuple[str, ...]) -> Iterator[None]:
    flags = loaded().backends.cuda  # which also has the CPU's
    with ExitStack() as undo:
        for name in backends:
            read, write = (getattr(flags, f) for f in (f"{name}_sdp_enabled", f"enable_{name}_sdp"))
            undo.enter_context(switched(read, write, False))
        yield


def _remedy(name: str, device: str, *backends: str) -> Remedy:
    def obstacles(survey: Survey) -> dict[str, bool]:
        return {
            "scaled_dot_product_attention is not called": not survey.runs("scaled_dot_product"),
            NO_GPU if device == "cuda" else "it is for a CPU": survey.device != device,
        }

    return Remedy(
        name,
        obstacles,
        lambda _: [f"torch.backends.cuda.enable_{each}_sdp(False)" for each in backends],
        lambda: partial(_without, backends),
        is_flag=True,
        slots=frozenset({"attention"}),
        may_slow=True,
        mends=("shape-search",) if backends == ("cudnn",) else (),
    )


REMEDIES = [
    _remedy("no-cudnn-attention", "cuda", "cudnn"),
    _remedy("efficient-attention", "cuda", "cudnn", "flash"),
    _remedy("math-attention", "cpu", "flash"),
]
