"""Results of any kind as named times, grouped by process and machine, and exported to trackers.

An export has one series for each clock, always in nanoseconds, so no series changes its meaning.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from truelap.core.estimate import Estimate
from truelap.core.units import duration
from truelap.render.blocks import Report, Row, Table
from truelap.results.base import Benchmark, Result, view_of

Files = Mapping[str, Sequence[Result]]  # the results in each file, by the file's name
ByProcess = dict[str, list[Benchmark]]  # one benchmark's measurements, by process
Processes = list[list[Benchmark]]  # those from one kind of machine, in a list for each process


def _benchmarks_in(results: Sequence[Result]) -> Iterator[Benchmark]:
    return (each for result in results for each in view_of(result).benchmarks(result))


def grouped(files: Files) -> dict[str, ByProcess]:
    """The files' benchmarks by name, and then by process."""
    found: defaultdict[str, ByProcess] = defaultdict(dict)
    for file, results in files.items():
        seen: dict[tuple[str, str], Benchmark] = {}
        for benchmark in _benchmarks_in(results):
            # Results that do not name their process count as one process for each file.
            process = benchmark.process or file
            if seen.setdefault((benchmark.name, process), benchmark) != benchmark:
                raise ValueError(
                    f"{file} has two results named {benchmark.name!r} from one process; "
                    "give each its own name"
                )
            found[benchmark.name].setdefault(process, []).append(benchmark)
    return dict(found)


def by_machine(runs: ByProcess, clock: str) -> dict[str, Processes]:
    """Group processes by hardware. For the host's clocks that means the CPU as well as the GPU."""
    machines = defaultdict(list)
    for results in runs.values():
        first = results[0]
        parts = [first.hardware] if clock == "device" else [first.hardware, first.cpu]
        machines[" with ".join(dict.fromkeys(parts))].append(results)
    return machines


def benchmark_of(
    result: Result,
    name: str,
    hardware: str,
    clocks: Mapping[str, Estimate | None],
    usual: str = "wall",
    cache: str = "warm",
    **details: Any,
) -> Benchmark:
    """`details` are further fields of `Benchmark`. Clocks that were not measured are left out."""
    known = {clock: time for clock, time in clocks.items() if time and time.median > 0}
    cpu, process = str(result.environment.get("cpu")), result.environment.get("process")
    process = str(process) if process else None
    name = name if cache == "warm" else f"{name} ({cache} cache)"
    usual = usual if usual in known else "wall"
    return Benchmark(name, known, usual, hardware, cpu, process, **details)


def across_processes(results: Sequence[Result], setting: str) -> Report | None:
    """Each benchmark's spread over the processes that measured it; None if there was only one."""
    named: defaultdict[str, list[Benchmark]] = defaultdict(list)
    for benchmark in _benchmarks_in(results):
        named[benchmark.name].append(benchmark)
    processes = max((len({run.process for run in runs}) for runs in named.values()), default=0)
    if processes < 2:
        return None
    rows = []
    for name, runs in named.items():
        clock = runs[0].usual_clock
        if times := [run.clocks[clock].median for run in runs if clock in run.clocks]:
            rows.append(Row(name, [clock, *(duration(pick(times)) for pick in (median, min, max))]))
    table = Table("", rows, ["clock", "median", "fastest", "slowest"])
    return Report(f"Across {processes} processes", setting, "", [table])


def to_github(results: Sequence[Result]) -> str:
    """JSON for github-action-benchmark's customSmallerIsBetter."""
    entries = [
        {
            "name": name if clock == "wall" else f"{name} ({clock} time)",
            "unit": "ns",
            "value": value,
            "range": f"± {(high - low) / 2:.6g}",
            "extra": f"{clock} time on {hardware}",
        }
        for name, clock, hardware, (value, low, high) in _exported_series(results)
    ]
    return json.dumps(entries, indent=2) + "\n"


def to_bencher(results: Sequence[Result]) -> str:
    """JSON in version 0 of the Bencher Metric Format, whose `latency` is in nanoseconds.

    Every Bencher project can read that version, while older ones cannot read version 1.
    """
    document: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for name, clock, _, figures in _exported_series(results):
        measure = "latency" if clock == "wall" else f"{clock}-time"
        keys = "value", "lower_value", "upper_value"
        document[name][measure] = dict(zip(keys, figures, strict=True))
    return json.dumps(document, indent=2) + "\n"


def _exported_series(results: Sequence[Result]) -> Iterator[tuple[str, str, str, list[float]]]:
    """Each series' name, clock and hardware, and in ns its median and its intervals' ends."""
    if not (named := grouped({"the export": results})):
        raise ValueError(
            "these results hold no benchmark times to export; those of bench, methods, compare, "
            "sweep, cold, run and scale do"
        )
    for name, processes in named.items():
        # Each machine gets its own series: a median across them is a time that none of them took.
        machines = by_machine(processes, "wall")
        for machine, on_machine in machines.items():
            label = f"{name} on {machine}" if len(machines) > 1 else name
            runs = [run for same_process in on_machine for run in same_process if not run.broken]
            for clock in ("wall", "device"):
                if times := [run.clocks[clock] for run in runs if clock in run.clocks]:
                    centre = median(time.median for time in times)
                    ends = min(time.low for time in times), max(time.high for time in times)
                    yield label, clock, runs[0].hardware, [1e9 * t for t in (centre, *ends)]
