"""cuDNN's search for the fastest convolution, which pays unless shapes keep changing."""

from contextlib import AbstractContextManager
from functools import partial

from truelap.backends.pytorch import loaded
from truelap.features.optimization.remedies.switches import switched
from truelap.features.optimization.remedy import NO_GPU, Remedy, Survey


def _searching(on: bool) -> AbstractContextManager[None]:
    cudnn = loaded().backends.cudnn
    return switched(lambda: cudnn.benchmark, partial(setattr, cudnn, "benchmark"), on)


def _remedy(name: str, on: bool) -> Remedy:
    def obstacles(survey: Survey) -> dict[str, bool]:
        return {
            NO_GPU: survey.device != "cuda",
            "there are no convolutions": not survey.runs("convolution"),
            "that is the setting already": survey.cudnn_searches == on,
        }

    return Remedy(
        name,
        obstacles,
        lambda _: [f"torch.backends.cudnn.benchmark = {on}"],
        lambda: partial(_searching, on),
        is_flag=True,
        slots=frozenset({"cudnn"}),
        may_slow=True,  # the search takes seconds in each run
        mends=() if on else ("shape-search",),
    )


REMEDIES = [
    _remedy("cudnn-search", True),
    _remedy("no-cudnn-search", False),
]
