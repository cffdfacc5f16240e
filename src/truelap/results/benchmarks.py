"""Results of any kind as plain named times, for the gate and for other tools."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from truelap.core.units import plural
from truelap.features.cold.result import ColdStart
from truelap.features.comparison.result import Comparison
from truelap.features.distributed.job.result import Job, Scaling
from truelap.features.sweeps.result import Sweep
from truelap.features.timers.result import Methods
from truelap.features.timing.result import CLOCKS, Timing
from truelap.features.timing.verdict import GPU_SETS_THE_PACE
from truelap.features.training.result import Run
from truelap.results.base import Estimate, Result, estimate

_DIFFERS = "its outputs differ from the first candidate's"


@dataclass(frozen=True)
class Benchmark:
    name: str
    clocks: dict[str, Estimate]
    usual_clock: str
    """The one that says most about it: device time if the GPU sets the pace."""
    hardware: str
    cpu: str
    process: str | None
    host_pace: float | None = None
    broken: str | None = None
    """Why it has no time to go by: it failed, or gave another result."""
    repeated: bool = True
    """False for what a process can do only once."""


def benchmarks_in(result: Result) -> Iterator[Benchmark]:
    if isinstance(result, Timing):
        yield _of_timing(result, result.name, result)
    elif isinstance(result, Methods):
        yield _of_timing(result, result.name, result.timing)
    elif isinstance(result, Comparison):
        for candidate in result.candidates:
            made = _of_timing(result, f"{result.name}: {candidate.name}", candidate.paired_timing())
            yield replace(made, broken=_DIFFERS if candidate.outputs_differ else None)
    elif isinstance(result, Sweep):
        for row in result.rows:
            clocks = {"wall": row.wall, "device": row.device, result.clock: row.time}
            name = _with_cache(f"{result.name}: {row.name}", result.cache)
            broken = row.error or (_DIFFERS if "outputs-differ" in row.codes else None)
            made = _benchmark(result, name, row.hardware, result.clock, clocks)
            yield replace(made, host_pace=row.host_pace, broken=broken)
    elif isinstance(result, (Job, Scaling)):
        for job in [result] if isinstance(result, Job) else [row.job for row in result.rows]:
            name = f"{result.name} ({plural(job.ranks, 'rank')})"
            made = _benchmark(result, name, job.hardware, "wall", {"wall": job.latency})
            yield replace(made, broken=None if job.latency and job.ok else "the job failed")
    elif isinstance(result, Run) and not (result.rank and result.rank.size > 1):
        times = {result.name: result.step} if result.step else {}
        times |= {f"{result.name}: {lap}": time for lap, time in result.whole_laps().items()}
        for name, time in times.items():
            yield _benchmark(result, name, result.hardware, "wall", {"wall": time})
    elif isinstance(result, ColdStart):
        name = f"{result.name} (first call, {result.caches} compile caches)"
        made = _benchmark(
            result, name, result.hardware, "wall", {"wall": estimate([result.first_call])}
        )
        yield replace(made, repeated=False)


def _of_timing(result: Result, name: str, timing: Timing) -> Benchmark:
    clocks = {clock: getattr(timing, clock) for clock in CLOCKS}
    usual = "device" if timing.verdict in GPU_SETS_THE_PACE else "wall"
    made = _benchmark(result, _with_cache(name, timing.cache), timing.hardware, usual, clocks)
    return replace(made, host_pace=timing.host_pace)


def _benchmark(
    result: Result, name: str, hardware: str, usual: str, clocks: Mapping[str, Estimate | None]
) -> Benchmark:
    known = {clock: time for clock, time in clocks.items() if time and time.median > 0}
    cpu, process = str(result.environment.get("cpu")), result.environment.get("process")
    usual = usual if usual in known else "wall"
    return Benchmark(name, known, usual, hardware, cpu, str(process) if process else None)


def _with_cache(name: str, cache: str) -> str:
    return name if cache == "warm" else f"{name} ({cache} cache)"
