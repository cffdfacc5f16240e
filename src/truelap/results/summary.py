"""Many results in one short table."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from truelap.core.units import duration
from truelap.features.distributed.job.result import Job
from truelap.features.timing.result import Timing
from truelap.features.training.result import Run
from truelap.render.grid import Grid, Row
from truelap.results.base import Result
from truelap.results.benchmarks import Benchmark, benchmarks_in


def of_timings(timings: Sequence[Timing]) -> Grid:
    rows = []
    for timing in timings:
        device = duration(timing.device.median) if timing.device else "-"
        cells = [timing.name, duration(timing.wall.median), device, timing.verdict]
        rows.append(Row(cells, ", ".join(f"! {finding.code}" for finding in timing.findings)))
    hardware = ", ".join(dict.fromkeys(timing.hardware for timing in timings))
    return Grid("medians", hardware, ["", "wall", "device", "verdict"], rows)


def worth_showing(results: Sequence[Result]) -> list[Result]:
    """A job stands for its ranks, unless only one of them is there."""
    jobs = {
        (r.token, r.ranks) for r in results if isinstance(r, Job) and len(r.missing) + 1 < r.ranks
    }
    return [
        result
        for result in results
        if not (
            isinstance(result, Run) and result.rank and (result.rank.job, result.rank.size) in jobs
        )
    ]


def across_processes(results: Sequence[Result], setting: str) -> Grid | None:
    """None unless some benchmark was measured by several processes."""
    named: defaultdict[str, list[Benchmark]] = defaultdict(list)
    for benchmark in (each for result in results for each in benchmarks_in(result)):
        named[benchmark.name].append(benchmark)
    processes = max((len({run.process for run in runs}) for runs in named.values()), default=0)
    if processes < 2:
        return None
    rows = []
    for name, runs in named.items():
        clock = runs[0].usual_clock
        if times := [run.clocks[clock].median for run in runs if clock in run.clocks]:
            rows.append(Row([name, clock, *(duration(pick(times)) for pick in (median, min, max))]))
    header = ["", "clock", "median", "fastest", "slowest"]
    return Grid(f"Across {processes} processes", setting, header, rows)
