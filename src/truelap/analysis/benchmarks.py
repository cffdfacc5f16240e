"""Results of any kind as plain named times, for the gate and for other tools."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from truelap.analysis.verdict import GPU_SETS_THE_PACE
from truelap.results.base import Estimate, Result, estimate
from truelap.results.cold import ColdStart
from truelap.results.comparison import Comparison
from truelap.results.methods import Methods
from truelap.results.sweep import Sweep
from truelap.results.timing import CLOCKS, Timing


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


def benchmarks_in(result: Result) -> Iterator[Benchmark]:
    def named(
        name: str, cache: str, hardware: str, usual: str, **clocks: Estimate | None
    ) -> Benchmark:
        name = name if cache == "warm" else f"{name} ({cache} cache)"
        known = {clock: time for clock, time in clocks.items() if time and time.median > 0}
        cpu, process = str(result.environment.get("cpu")), result.environment.get("process")
        usual = usual if usual in known else "wall"
        return Benchmark(name, known, usual, hardware, cpu, process and str(process))

    def of_timing(name: str, timing: Timing, **better: Estimate) -> Benchmark:
        clocks = {clock: getattr(timing, clock) for clock in CLOCKS} | better
        usual = "device" if timing.verdict in GPU_SETS_THE_PACE else "wall"
        return named(name, timing.cache, timing.hardware, usual, **clocks)

    if isinstance(result, Timing):
        yield replace(of_timing(result.name, result), host_pace=result.host_pace)
    elif isinstance(result, Methods):
        yield of_timing(result.name, result.timing)
    elif isinstance(result, Comparison):
        for candidate in result.candidates:
            in_rounds = {c: candidate.clocks[c].time for c in CLOCKS if c in candidate.clocks}
            yield of_timing(f"{result.name}: {candidate.name}", candidate.timing, **in_rounds)
    elif isinstance(result, Sweep):
        for row in (row for row in result.rows if row.time):
            clocks = {"wall": row.wall, "device": row.device, result.clock: row.time}
            yield named(
                f"{result.name}: {row.name}", result.cache, row.hardware, result.clock, **clocks
            )
    elif isinstance(result, ColdStart):
        name = f"{result.name} (first call, {result.caches} compile caches)"
        yield named(name, "warm", result.hardware, "wall", wall=estimate([result.first_call]))
