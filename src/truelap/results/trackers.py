"""Results for services that track benchmarks over time.

Each clock is a series of its own with a fixed unit, so no series changes its meaning between runs.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from truelap.features.regression.analysis import by_machine, by_name
from truelap.results.base import Result


def to_github(results: Sequence[Result]) -> str:
    """For github-action-benchmark's customSmallerIsBetter."""
    entries = [
        {
            "name": name if clock == "wall" else f"{name} ({clock} time)",
            "unit": "ns",
            "value": value,
            "range": f"± {(high - low) / 2:.6g}",
            "extra": f"{clock} time on {hardware}",
        }
        for name, clock, hardware, (value, low, high) in _series(results)
    ]
    return json.dumps(entries, indent=2) + "\n"


def to_bencher(results: Sequence[Result]) -> str:
    """In Bencher Metric Format, whose built-in latency is nanoseconds."""
    document: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for name, clock, _, figures in _series(results):
        measure = "latency" if clock == "wall" else f"{clock}-time"
        keys = "value", "lower_value", "upper_value"
        document[name][measure] = dict(zip(keys, figures, strict=True))
    return json.dumps(document, indent=2) + "\n"


def _series(results: Sequence[Result]) -> Iterator[tuple[str, str, str, list[float]]]:
    """Nanoseconds: the median over processes, and the ends of all their intervals."""
    if not (named := by_name({"the export": results})):
        raise ValueError(
            "only the results of bench, methods, compare, sweep, cold, run and scale can be "
            "exported so"
        )
    for name, processes in named.items():
        # A median over unlike machines is a time that none of them took.
        machines = by_machine(processes, "wall")
        for machine, side in machines.items():
            label = f"{name} on {machine}" if len(machines) > 1 else name
            runs = [run for same_process in side for run in same_process if not run.broken]
            for clock in ("wall", "device"):
                if times := [run.clocks[clock] for run in runs if clock in run.clocks]:
                    centre = median(time.median for time in times)
                    ends = min(time.low for time in times), max(time.high for time in times)
                    yield label, clock, runs[0].hardware, [1e9 * t for t in (centre, *ends)]
