"""Another number of threads for the CPU's operators."""

import os
from collections.abc import Callable
from functools import partial

from truelap.backends.pytorch import loaded
from truelap.features.optimization.remedies.switches import switched
from truelap.features.optimization.remedy import Remedy, Survey
from truelap.system import cpu


def cores_for_this_process() -> int:
    """The usable cores, shared out among the ranks that torchrun has started on this machine."""
    return max(1, int(cpu.cores()) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def _remedy(name: str, count: Callable[[int], int]) -> Remedy:
    def obstacles(survey: Survey) -> dict[str, bool]:
        return {
            "the work is not on the CPU": survey.device != "cpu"
            and "oversubscribed" not in survey.causes,
            "that is the setting already": count(survey.cores) == survey.threads,
            "that is one thread": count(survey.cores) <= 1 and name != "one-thread",
        }

    return Remedy(
        name,
        obstacles,
        lambda spelling: [f"torch.set_num_threads({count(spelling.survey.cores)})"],
        lambda: partial(
            switched,
            loaded().get_num_threads,
            loaded().set_num_threads,
            max(1, count(cores_for_this_process())),
        ),
        is_flag=True,
        slots=frozenset({"threads"}),
        may_slow=True,
        mends=("oversubscribed",),
    )


REMEDIES = [
    _remedy("all-threads", lambda cores: cores),
    _remedy("half-threads", lambda cores: cores // 2),
    _remedy("one-thread", lambda cores: 1),
]
