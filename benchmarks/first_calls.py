"""How much of a first call `cold_start` explains, beside the same call under a plain timer."""

import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import truelap
from benchmarks.common import print_table, print_target
from truelap.core.units import duration
from truelap.features.cold.caches import redirect

START = "import torch; rand = lambda *shape: torch.randn(shape, device='cuda')\n"
WORKLOADS = {
    "matmul": ("a, b = rand(10000, 500), rand(500, 200)", "a @ b"),
    "convolution": ("f, x = torch.nn.Conv2d(3, 256, 5).cuda(), rand(1, 3, 224, 224)", "f(x)"),
    "FFT": ("x = rand(1024, 1024)", "torch.fft.rfft2(x)"),
    "sort": ("x = rand(1 << 22)", "x.sort()"),
    "compiled": ("f, x = torch.compile(lambda x: (x.sin() + 1).relu()), rand(1 << 20)", "f(x)"),
}
PLAIN = """{}
import time; torch.cuda.synchronize(); began = time.perf_counter()
y = {}
torch.cuda.synchronize(); print(time.perf_counter() - began)"""


def plain(setup: str, statement: str) -> float:
    """With no instrument, from empty compile caches too."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | redirect(Path(folder), empty=True)
        command = [sys.executable, "-c", PLAIN.format(setup, statement)]
        return float(subprocess.check_output(command, env=variables))


def main() -> None:
    rows, shares, adds_up = [], [], True
    for name, (setup, statement) in WORKLOADS.items():
        plain(START + setup, statement)  # or whichever came first would fill the file cache
        cold = truelap.cold_start(statement, START + setup, caches="empty")
        shares.append(1 - cold.causes["remainder"] / cold.first_call)
        adds_up &= math.isclose(sum(cold.causes.values()), cold.first_call)
        large = [f"{c} {s / cold.first_call:.0%}" for c, s in list(cold.causes.items())[:3]]
        times = cold.first_call, plain(START + setup, statement)
        rows.append((name, *map(duration, times), f"{shares[-1]:.1%}", ", ".join(large)))
    print_table(("First call", "cold_start", "Plain timer", "Explained", "Largest causes"), rows)
    print_target("90% explained", f"{min(shares):.1%} at worst", min(shares) >= 0.9)
    print_target("causes and remainder equal the total", str(adds_up), adds_up)


if __name__ == "__main__":
    main()
