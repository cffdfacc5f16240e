"""How a report's time and size grow with ten times the result. It needs no GPU."""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

import truelap
from benchmarks.common import print_table, print_target, seconds_for

DATA = Path(__file__).parents[1] / "tests" / "data"
ROUNDS = 3


def benchmarks(count: int) -> tuple[list, float]:
    """Real results from a GPU, under names of their own."""
    real = truelap.load(DATA / "v1-bench-timeline.json")
    return [replace(real[i % len(real)], name=f"benchmark {i}") for i in range(count)], 0.0


def steps(count: int) -> tuple[list, float]:
    """With the time from the last step to the result."""
    model, x = torch.nn.Identity(), torch.ones(1)
    with truelap.watch() as w, torch.no_grad():
        for _ in range(count):
            with truelap.lap("step"):
                model(x)
        began = time.perf_counter()
    return [w.result], time.perf_counter() - began


def report(saved: Path) -> None:
    words = ["report", str(saved), "-o", str(saved.with_suffix(".html"))]
    subprocess.run([sys.executable, "-m", "truelap", *words], stdout=subprocess.DEVNULL, check=True)


def main() -> None:
    rows = []
    for make, usual in ((benchmarks, 1000), (steps, 100_000)):
        with tempfile.TemporaryDirectory() as folder:
            files, ending = {n: Path(folder, f"{n}.json") for n in (usual, 10 * usual)}, {}
            for count, file in files.items():
                results, ending[count] = make(count)
                truelap.save(results, file)
            rounds = [{n: seconds_for(report, f) for n, f in files.items()} for _ in range(ROUNDS)]
            times = {count: ending[count] + min(each[count] for each in rounds) for count in files}
            for count, file in files.items():
                sizes = [path.stat().st_size / 1e6 for path in (file, file.with_suffix(".html"))]
                name = f"{count:,} {make.__name__}"
                rows.append([name, f"{times[count]:.2f} s", *(f"{size:.2f} MB" for size in sizes)])
        growth = times[10 * usual] / times[usual]
        print_target(f"{name} within 12 times as long", f"{growth:.1f}", growth <= 12)
        print_target("their page under 10 MB", rows[-1][-1], sizes[1] < 10)
    print_table(["result", "truelap report -o page.html", "saved file", "page"], rows)


if __name__ == "__main__":
    main()
