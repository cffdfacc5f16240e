"""Do truelap's hardware counters agree with Nsight Compute's, and how much sooner do they come?

Both tools run one script, over the kernels of `limited_kernels`. It needs `ncu` on PATH.
"""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import truelap
from benchmarks.common import print_table, print_target, seconds_for
from truelap.backends.cuda.metrics import PERCENT_OF_PEAK

MOST_POINTS, LEAST_SOONER = 5, 5
run = partial(subprocess.run, check=True, stdout=subprocess.PIPE, text=True)


def with_truelap(path: str) -> None:
    from benchmarks.limited_kernels import every

    found = {}
    for each in every():
        kernels = truelap.bench(each.call, explain=True, budget=0.1).kernels
        launches = sum(kernel.count for kernel in kernels if kernel.kind == "kernel")
        found[each.name] = round(launches), kernels[0].utilization
    Path(path).write_text(json.dumps(found))


def under_nsight() -> None:
    import torch

    from benchmarks.limited_kernels import every

    for each in every():
        each.call()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            each.call()
            torch.cuda.synchronize()


def launches_in(report: str) -> Iterator[dict[str, str]]:
    table = run(["ncu", "--import", report, "--page", "raw", "--csv", "--print-units", "base"])
    return islice(csv.DictReader(table.stdout.splitlines()), 1, None)  # after the row of units


def figure(launch: dict[str, str], metric: str) -> float:
    return float(launch[metric].replace(",", ""))


def main() -> None:
    script = [sys.executable, "-m", __spec__.name]
    # Nsight Compute would otherwise set the card's clocks, and flush the caches.
    ncu = ["ncu", "--set", "full", "--clock-control", "none", "--cache-control", "none"]
    ncu += ["--profile-from-start", "off", "--metrics", ",".join(PERCENT_OF_PEAK.values())]
    with tempfile.TemporaryDirectory() as folder:
        saved, report = f"{folder}/ours.json", f"{folder}/theirs.ncu-rep"
        run([*script, "under_nsight"])  # fills the compilers' caches for both
        ours = seconds_for(run, [*script, "with_truelap", saved])
        theirs = seconds_for(run, [*ncu, "-o", report, *script, "under_nsight"])
        found, launches = json.loads(Path(saved).read_text()), launches_in(report)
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
    sooner = f"{theirs / ours:.1f}x ({ours:.1f} s against {theirs:.1f} s)"
    print_target("sooner than ncu --set full", sooner, theirs / ours >= LEAST_SOONER)


if __name__ == "__main__":
    if sys.argv[1:]:
        {"with_truelap": with_truelap, "under_nsight": under_nsight}[sys.argv[1]](*sys.argv[2:])
    else:
        main()
