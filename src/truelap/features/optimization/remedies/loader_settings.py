"""A DataLoader's workers and pinned memory.

Workers do not persist: that would draw fewer random numbers, and so shuffle later epochs otherwise.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from truelap.backends.pytorch import loaded
from truelap.features.optimization.remedies.thread_count import cores_for_this_process
from truelap.features.optimization.remedy import NO_GPU, Remedy, Survey
from truelap.introspect.patching import Function, Patches

_FEWEST_WORKERS, _MOST_WORKERS = 2, 8  # two overlap reads even on one core; more take much memory
_NO_LOADER = "it is for a script's DataLoader over an indexable dataset"


def _workers(cores: int) -> int:
    return max(_FEWEST_WORKERS, min(_MOST_WORKERS, cores - 1))


@contextmanager
def _changing_new_loaders(change: Callable[[Any], None]) -> Iterator[None]:
    def then_change(make: Function) -> Function:
        def hook(loader: Any, *args: Any, **kwargs: Any) -> None:
            make(loader, *args, **kwargs)
            change(loader)

        return hook

    with Patches() as patches:
        patches.wrap("torch.utils.data:DataLoader.__init__", then_change)
        yield


def _add_workers(loader: Any) -> None:
    # Each worker would yield all of an iterable dataset, and a worker cannot start workers.
    is_iterable = isinstance(loader.dataset, loaded().utils.data.IterableDataset)
    if not is_iterable and not multiprocessing.current_process().daemon:
        loader.num_workers = max(loader.num_workers, _workers(cores_for_this_process()))
        loader.prefetch_factor = loader.prefetch_factor or 2


def _against_workers(survey: Survey) -> dict[str, bool]:
    return {
        _NO_LOADER: survey.loader_workers is None,
        "the dataset changes as it is read, which workers would lose": survey.dataset_has_state,
        "the loop hardly waits for data": not survey.may_suffer_from("data-bound"),
        "the loader has enough": (survey.loader_workers or 0) >= _workers(survey.cores),
    }


def _against_pinning(survey: Survey) -> dict[str, bool]:
    return {
        NO_GPU: survey.device != "cuda",
        _NO_LOADER: survey.loader_workers is None,
        "it is on already": survey.pins_memory,
        "copies take next to no time": not survey.may_suffer_from("transfer-bound"),
    }


REMEDIES = [
    Remedy(
        "loader-workers",
        _against_workers,
        setting=lambda: partial(_changing_new_loaders, _add_workers),
        mends=("data-bound",),
    ),
    Remedy(
        "pinned-memory",
        _against_pinning,
        setting=lambda: partial(_changing_new_loaders, lambda it: setattr(it, "pin_memory", True)),
        mends=("transfer-bound",),
    ),
]
