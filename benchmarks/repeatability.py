"""How well the time of ResNet-50 at batch 1 repeats from call to call."""

from statistics import fmean, stdev

import torch
import torchvision
from torch.utils.benchmark import Timer
from triton.testing import do_bench

import truelap
from benchmarks.common import print_table, print_target

REPEATS = 8


def main() -> None:
    model = torchvision.models.resnet50().cuda().eval().requires_grad_(False)
    image = torch.randn(1, 3, 224, 224, device="cuda")

    def forward():
        return model(image)

    timings = [truelap.bench(forward) for _ in range(REPEATS)]
    timer = Timer("forward()", globals={"forward": forward})
    series = {
        "truelap device": [timing.device.median for timing in timings],
        "truelap wall": [timing.wall.median for timing in timings],
        "do_bench": [do_bench(forward, return_mode="median") / 1e3 for _ in range(REPEATS)],
        "torch Timer": [timer.blocked_autorange().median for _ in range(REPEATS)],
    }
    variation = {name: stdev(times) / fmean(times) for name, times in series.items()}
    rows = [
        [name, f"{1e6 * fmean(series[name]):.0f} µs", f"{cv:.2%}"] for name, cv in variation.items()
    ]
    print_table(["Timer", "Mean", "Coefficient of variation"], rows)
    ours = variation["truelap device"]
    print_target("device time repeats within 0.3%", f"{ours:.2%}", ours <= 0.003)
    print(timings[-1])


if __name__ == "__main__":
    main()
