"""What a sample costs in each stage of a data pipeline."""

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from truelap.watching.journal import Stages
from truelap.watching.ledger import added
from truelap.watching.stages import PINNED, PINNING

RARE = "rare slow batches"
_UNEXPLAINED = 1.5


class Costs(NamedTuple):
    stages: dict[str, float]
    """Seconds for a sample, largest first."""
    batch: float
    cpu: float
    """A batch's, outside the thread that pins."""
    samples: float
    """In a batch."""

    def pace(self, workers: int) -> float:
        """The time from batch to batch that these stages account for."""
        return self.batch / max(1, workers) + self.stages.get(PINNING, 0.0) * self.samples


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
    cpu, samples = fetched.cpu / fetched.batches, fetched.samples / fetched.batches
    return Costs(_largest_first(stages), batch, cpu, samples)


def of_a_step(totals: Sequence[Stages], datasets: Collection[int], zipped: int) -> Costs | None:
    """Loaders that are read side by side add up, over the samples of the first."""
    if zipped == 1:
        return costs(totals, datasets)
    if not (each := [own for dataset in datasets if (own := costs(totals, [dataset]))]):
        return None
    share, samples = min(1.0, zipped / len(each)), each[0].samples
    stages: dict[str, float] = {}
    for own in each:
        for name, seconds in own.stages.items():
            stages[name] = stages.get(name, 0.0) + share * seconds * own.samples / samples
    batch, cpu = sum(own.batch for own in each), sum(own.cpu for own in each)
    return Costs(_largest_first(stages), share * batch, share * cpu, samples)


def _largest_first(stages: dict[str, float]) -> dict[str, float]:
    return dict(sorted(stages.items(), key=lambda stage: -stage[1]))
