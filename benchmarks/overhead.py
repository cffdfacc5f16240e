"""What an empty function reads, and what `import truelap` costs. Needs no GPU."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from torch.utils.benchmark import Timer

import truelap
from benchmarks.common import print_target


def import_time(statement: str) -> float:
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


def time_to_script(*launcher: str) -> float:
    """Seconds from starting a command until the first line of its script runs."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "script.py")).write_text("import time; print(time.time())")
        began, command = time.time(), [sys.executable, *launcher, str(script)]
        return float(subprocess.check_output(command, stderr=subprocess.DEVNULL)) - began


def empty() -> None:
    pass


def main() -> None:
    ours = truelap.bench(empty).wall.median
    theirs = Timer("empty()", globals={"empty": empty}).blocked_autorange().median
    figure = f"{1e9 * ours:.0f} ns (torch Timer: {1e9 * theirs:.0f} ns)"
    print_target("an empty function under 100 ns", figure, ours < 100e-9)

    torch_time = import_time("import torch")
    bare, loaded = import_time("import truelap"), import_time("from truelap import bench")
    figure = (
        f"{1e3 * bare:.1f} ms of {torch_time:.2f} s ({bare / torch_time:.4f}); "
        f"with bench loaded, {1e3 * loaded:.0f} ms"
    )
    print_target("import in 1/20 of torch's time", figure, bare <= torch_time / 20)

    pairs = [(time_to_script(), time_to_script("-m", "truelap", "run")) for _ in range(21)]
    plain, watched = map(median, zip(*pairs, strict=True))
    ratio = f"{watched / plain:.1f} times plain Python's {1e3 * plain:.0f} ms"
    print(f"`truelap run` reaches its script after {1e3 * watched:.0f} ms, {ratio}")


if __name__ == "__main__":
    main()
