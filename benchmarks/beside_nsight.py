"""Do truelap's hardware counters agree with Nsight Compute's, and how much sooner do they come?

Both tools run the same script: over the kernels of `limited_kernels`, one at a time, or with the
argument "model" over AlexNet's forward pass. It needs `ncu` on PATH.
"""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import truelap
from benchmarks.common import print_table, print_target, seconds_for
from truelap.backends.cuda.metrics import PERCENT_OF_PEAK

MOST_POINTS, LEAST_SOONER = 5, 5
run = partial(subprocess.run, check=True, stdout=subprocess.PIPE, text=True)


def calls_of(suite: str) -> Iterator[tuple[str, Callable[[], object]]]:
    if suite == "model":
        import torch

        from examples.models import alexnet, ready

        yield "AlexNet", partial(ready(alexnet())[0], torch.randn(64, 3, 224, 224, device="cuda"))
    else:
        from benchmarks.limited_kernels import every

        yield from ((each.name, each.call) for each in every())


def with_truelap(suite: str, path: str) -> None:
    found = {}
    for name, call in calls_of(suite):
        kernels = truelap.bench(call, explain=True, budget=0.1).kernels
        launches = sum(kernel.count for kernel in kernels if kernel.kind == "kernel")
        found[name] = round(launches), kernels[0].utilization
    Path(path).write_text(json.dumps(found))


def under_nsight(suite: str) -> None:
    import torch

    for _, call in calls_of(suite):
        call()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            call()
            torch.cuda.synchronize()


def launches_in(report: str) -> Iterator[dict[str, str]]:
    table = run(["ncu", "--import", report, "--page", "raw", "--csv", "--print-units", "base"])
    return islice(csv.DictReader(table.stdout.splitlines()), 1, None)  # after the row of units


def figure(launch: dict[str, str], metric: str) -> float:
    return float(launch[metric].replace(",", ""))


def main(suite: str = "kernels") -> None:
    script = [sys.executable, "-m", __spec__.name]
    # Nsight Compute would otherwise set the card's clocks. Both tools empty the caches.
    ncu = ["ncu", "--set", "full", "--clock-control", "none"]
    ncu += ["--profile-from-start", "off", "--metrics", ",".join(PERCENT_OF_PEAK.values())]
    with tempfile.TemporaryDirectory() as folder:
        saved, report = f"{folder}/ours.json", f"{folder}/theirs.ncu-rep"
        run([*script, "under_nsight", suite])  # fills the compilers' caches for both
        ours = seconds_for(run, [*script, "with_truelap", suite, saved])
        theirs = seconds_for(run, [*ncu, "-o", report, *script, "under_nsight", suite])
        found, launches = json.loads(Path(saved).read_text()), launches_in(report)
    if suite != "model":
        compare_figures(found, launches)
    elif not all(utilization for _, utilization in found.values()):
        sys.exit("truelap read no counters")
    sooner = f"{theirs / ours:.1f}x ({ours:.1f} s against {theirs:.1f} s)"
    print_target("sooner than ncu --set full", sooner, theirs / ours >= LEAST_SOONER)


def compare_figures(found: dict[str, Any], launches: Iterator[dict[str, str]]) -> None:
    rows, worst = [], 0.0
    for name, (count, utilization) in found.items():
        longest = max(
            islice(launches, count), key=lambda row: figure(row, "gpu__time_duration.sum")
        )
        pairs = {
            unit: (100 * share, figure(longest, PERCENT_OF_PEAK[unit]))
            for unit, share in utilization.items()
        }
        if pairs:
            unit = max(pairs, key=lambda unit: abs(pairs[unit][0] - pairs[unit][1]))
            worst = max(worst, abs(pairs[unit][0] - pairs[unit][1]))
            rows.append((name, unit, *(f"{percent:.1f}" for percent in pairs[unit])))
    if next(launches, None):
        sys.exit("Nsight Compute saw more launches than truelap, so they cannot be matched")
    print_table(("Kernel", "Unit that differs most", "truelap, %", "Nsight Compute, %"), rows)
    agreement = f"{worst:.1f} points, over {len(rows)} of {len(found)} kernels"
    print_target("largest difference", agreement, bool(rows) and worst <= MOST_POINTS)


if __name__ == "__main__":
    if child := {"with_truelap": with_truelap, "under_nsight": under_nsight}.get(
        "".join(sys.argv[1:2])
    ):
        child(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
