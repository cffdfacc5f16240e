"""What a sample costs in each stage of a data pipeline, and what its workers cost the loop."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from truelap.results import findings
from truelap.results.findings import Finding
from truelap.watching.hooks.loader_stages import PINNED, PINNING
from truelap.watching.journal import StageTimes
from truelap.watching.journal_writer import added

RARE = "rare slow batches"
_UNEXPLAINED = 1.5
_CONTENDED, _BUSY_WORKERS = 0.1, 0.3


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


def costs(totals: Iterable[StageTimes], datasets: Collection[int]) -> Costs | None:
    """A worker's first batch pays for imports and opening files, so it counts only if alone."""
    latest = list({(entry.dataset, entry.first_batches): entry for entry in totals}.values())

    def total(wanted: Collection[int]) -> StageTimes | None:
        own = [entry for entry in latest if entry.dataset in wanted]
        return reduce(
            added,
            [entry for entry in own if not entry.first_batches and entry.batches] or own,
            None,
        )

    if not (fetched := total(datasets)) or not fetched.samples:
        return None
    # Batches can differ in size, so the timed ones and the rest are set side by side by sample.
    all_samples = fetched.samples + fetched.untimed_samples
    sample = (sum(fetched.seconds.values()) + fetched.untimed_seconds) / all_samples
    size = all_samples / (fetched.batches + fetched.untimed)
    timed_size = fetched.samples / fetched.batches
    stages = {name: t / timed_size for name, t in _parts_of(sample * timed_size, fetched).items()}
    if pinned := total([PINNED]):
        stages |= {name: t / pinned.batches / size for name, t in pinned.seconds.items()}
    return Costs(_largest_first(stages), sample * size, fetched.cpu / fetched.samples * size, size)


def _parts_of(batch: float, fetched: StageTimes) -> dict[str, float]:
    """The timed batches' stages, fitted to the mean of all batches."""
    means = {name: seconds / fetched.batches for name, seconds in fetched.seconds.items()}
    timed = sum(means.values())
    if batch > _UNEXPLAINED * timed:
        return means | {RARE: batch - timed}
    # A hiccup weighs much among so few batches, so an excess comes off the stages that varied.
    varied = timed - sum(fetched.shortest.values())
    if timed > batch and varied > 0:
        cut = min(1.0, (timed - batch) / varied)
        means = {name: t - cut * (t - fetched.shortest[name]) for name, t in means.items()}
    if (timed := sum(means.values())) > _UNEXPLAINED * batch:
        return {name: seconds * batch / timed for name, seconds in means.items()}
    return means


def of_a_step(totals: Sequence[StageTimes], datasets: Collection[int], zipped: int) -> Costs | None:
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


def about_contention(
    compute: float, ran: float, queued: float, workers: int, worker_cores: float, threads: int,
    cores: float,
) -> Iterator[Finding]:  # fmt: skip
    """Times are the training thread's in one step, outside its wait for data."""
    # With room for them all, it is something else that holds the cores.
    crowded = worker_cores >= _BUSY_WORKERS and worker_cores + threads >= 0.9 * cores
    if crowded and queued > _CONTENDED * compute > 0:
        yield findings.cpu_contention(
            compute=compute, ran=ran, queued=queued, workers=workers, worker_cores=worker_cores,
            cores=cores, threads=threads,
        )  # fmt: skip
