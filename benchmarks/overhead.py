"""What an empty function reads, and what `import truelap` costs. Needs no GPU."""

import subprocess
import sys
from statistics import median

from torch.utils.benchmark import Timer

import truelap
from benchmarks.common import print_target


def import_time(statement: str) -> float:
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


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


if __name__ == "__main__":
    main()
