"""What a sample costs in each stage of a data pipeline."""

from collections.abc import Collection, Iterable
from functools import reduce
from typing import NamedTuple

from truelap.watching.journal import Stages
from truelap.watching.ledger import added
from truelap.watching.stages import PINNED

RARE = "rare slow batches"
_UNEXPLAINED = 1.5


class Costs(NamedTuple):
    stages: dict[str, float]
    """Seconds for a sample, largest first."""
    batch: float
    cpu: float
    """A batch's, outside the thread that pins."""


def costs(totals: Iterable[Stages], datasets: Collection[int]) -> Costs | None:
    """A worker's first batch pays for imports and opening files, so it counts only if alone."""
    latest = list({(entry.dataset, entry.first_batches): entry for entry in totals}.values())

    def total(wanted: Collection[int]) -> Stages | None:
        own = [entry for entry in latest if entry.dataset in wanted]
        return reduce(
            added,
            [entry for entry in own if not entry.first_batches and entry.batches] or own,
            None,
        )

    if not (fetched := total(datasets)) or not fetched.samples:
        return None
    stages = {name: seconds / fetched.samples for name, seconds in fetched.seconds.items()}
    if pinned := total([PINNED]):
        samples = pinned.batches * fetched.samples / fetched.batches
        stages |= {name: seconds / samples for name, seconds in pinned.seconds.items()}
    timed = sum(fetched.seconds.values())
    batch = (timed + fetched.untimed_seconds) / (fetched.batches + fetched.untimed)
    if batch > _UNEXPLAINED * timed / fetched.batches:
        stages[RARE] = (batch * fetched.batches - timed) / fetched.samples
    ordered = dict(sorted(stages.items(), key=lambda stage: -stage[1]))
    return Costs(ordered, batch, fetched.cpu / fetched.batches)
