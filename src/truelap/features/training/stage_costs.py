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
_MISMATCH = 1.5  # a ratio between the timed and the mean batch that is too large to be noise
_CONTENDED = 0.1  # of the loop's compute time; a longer wait for a core is worth a finding
_BUSY_WORKERS = 0.3  # cores; workers that use less cannot be what the loop waits for


class Costs(NamedTuple):
    stages: dict[str, float]  # seconds for a sample, largest first
    batch: float  # seconds for a batch, without pinning
    cpu: float  # CPU seconds for a batch, without pinning
    samples: float  # in a batch

    def batch_interval(self, workers: int) -> float:
        """The time from batch to batch that these stages account for."""
        return self.batch / max(1, workers) + self.stages.get(PINNING, 0.0) * self.samples


def costs(totals: Iterable[StageTimes], datasets: Collection[int]) -> Costs | None:
    """What loading `datasets` costs. First batches pay for start-up, so count only if alone."""
    latest = list({(entry.dataset, entry.first_batches): entry for entry in totals}.values())

    def total(wanted: Collection[int]) -> StageTimes | None:
        own = [entry for entry in latest if entry.dataset in wanted]
        later = [entry for entry in own if not entry.first_batches and entry.batches]
        return reduce(added, later or own, None)

    if not (fetched := total(datasets)) or not fetched.samples:
        return None
    # Batches can differ in size, so those timed by stage are compared with the rest per sample.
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
    if batch > _MISMATCH * timed:
        return means | {RARE: batch - timed}
    # One hiccup skews the mean of a few batches, so an excess comes off the stages that varied.
    varied = timed - sum(fetched.shortest.values())
    if timed > batch and varied > 0:
        cut = min(1.0, (timed - batch) / varied)
        means = {name: t - cut * (t - fetched.shortest[name]) for name, t in means.items()}
    if (timed := sum(means.values())) > _MISMATCH * batch:
        return {name: seconds * batch / timed for name, seconds in means.items()}
    return means


def of_a_step(totals: Sequence[StageTimes], datasets: Collection[int], zipped: int) -> Costs | None:
    """A step's loading costs. `zipped` loaders are added up, per sample of the first one."""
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
    compute: float,
    ran: float,
    queued: float,
    workers: int,
    worker_cores: float,
    threads: int,
    cores: float,
) -> Iterator[Finding]:
    """A finding if workers take the loop's cores. Times are for a step, without its data wait."""
    # If there are cores enough for the workers and the threads, another program is the cause.
    crowded = worker_cores >= _BUSY_WORKERS and worker_cores + threads >= 0.9 * cores
    if crowded and queued > _CONTENDED * compute > 0:
        yield findings.cpu_contention(
            compute=compute,
            ran=ran,
            queued=queued,
            workers=workers,
            worker_cores=worker_cores,
            cores=cores,
            threads=threads,
        )
