"""What watching costs: a step, a launch, and memory over a million steps."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
import torch
from torch.utils.data import DataLoader

import truelap
from benchmarks.common import print_table, print_target, seconds_for
from benchmarks.planted import under_traceml


class Loop:
    """A whole training loop, whose loader hands out one ready batch."""

    def __init__(self, model: torch.nn.Module, x: torch.Tensor) -> None:
        self.model, self.labels = model, torch.zeros(len(x), dtype=torch.long, device=x.device)
        self.optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        self.loader = DataLoader(range(10**7), None, collate_fn=lambda _: x)

    def run(self, steps: int, around_step: Callable = nullcontext) -> float:
        """Seconds a step, until the GPU has finished."""
        began = time.perf_counter()
        for x in islice(self.loader, steps):
            with around_step(self.model):
                self.optimizer.zero_grad()
                logits = self.model(x.to(self.labels.device))
                torch.nn.functional.cross_entropy(logits, self.labels).backward()
                self.optimizer.step()
        self.labels.sum().item()
        return (time.perf_counter() - began) / steps


def tiny() -> Loop:
    torch.set_num_threads(1)
    layers = torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
    return Loop(torch.nn.Sequential(*layers), torch.randn(4, 8))


def watched(loop: Loop, lead: int, steps: int) -> float:
    """After the first GPU window, and with the sampler still at its most eager."""
    with truelap.watch() as w:
        loop.run(lead - 1)
        loop.run(1)  # on an idle GPU, so CUPTI is detached here
        seconds = loop.run(steps)
    assert w.result.steps == lead + steps, w.result
    return seconds


def paired(loop: Loop, lead: int, steps: int, rounds: int) -> tuple[float, float]:
    """The plain step and what watching adds: medians over rounds in alternating order."""
    plain, added = [], []
    for number in range(rounds):
        arms = {"plain": lambda: (loop.run(lead), loop.run(steps))[1]}
        arms["watched"] = lambda: watched(loop, lead, steps)
        times = {arm: arms[arm]() for arm in sorted(arms, reverse=number % 2 == 1)}
        plain.append(times["plain"])
        added.append(times["watched"] - times["plain"])
    return median(plain), median(added)


def profiled(loop: Loop, steps: int) -> float:
    plain = loop.run(steps)
    with torch.profiler.profile():
        return loop.run(steps) - plain


def whole_watch(loop: Loop, steps: int, rounds: int) -> float:
    """The share that a short run takes longer, with CUPTI's attaching and its window."""

    def watching() -> None:
        with truelap.watch():
            loop.run(steps)

    return median(seconds_for(watching) / seconds_for(loop.run, steps) - 1 for _ in range(rounds))


def on_gpu() -> None:
    from torchvision.models import resnet18, resnet50

    def ten_linear() -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(10)))

    cases = {
        "ResNet-50, batch 128": (resnet50, (128, 3, 224, 224), 6, 4, 0.01),
        "ResNet-18, batch 8": (resnet18, (8, 3, 224, 224), 20, 40, 0.03),
        "ten Linear layers": (ten_linear, (32, 64), 100, 30, 0.03),
    }
    loops, rows = {}, []
    for name, (model, shape, steps, rounds, limit) in cases.items():
        loop = loops[name] = Loop(model().cuda(), torch.randn(shape, device="cuda"))
        loop.run(5)
        plain, added = paired(loop, 10, steps, rounds)
        once = median(watched(loop, 2, 12) - loop.run(12) for _ in range(3)) * 12
        rows.append(
            [name, f"{plain * 1e3:.2f} ms", f"{added / plain:+.1%}", f"{once * 1e3:.0f} ms"]
        )
        print_target(f"{name} within {limit:.0%}", f"{added / plain:+.1%}", added <= limit * plain)
    longer = whole_watch(loops["ten Linear layers"], 600, 5)
    print_target("a whole watch of 600 such steps within 3%", f"{longer:+.1%}", longer <= 0.03)
    for row, loop in zip(rows, loops.values(), strict=True):  # last, as it leaves CUPTI attached
        row.append(f"{profiled(loop, 10) * 1e3 / float(row[1].split()[0]):+.0%}")
    print_table(["model", "plain step", "watched", "a GPU window", "torch.profiler"], rows)


def on_cpu() -> None:
    (loop := tiny()).run(200)
    plain, added = paired(loop, 50, 300, 40)
    row = [f"{plain * 1e6:.0f} µs", f"{added * 1e6:+.0f} µs"]
    row.append(f"{median(profiled(loop, 300) for _ in range(3)) * 1e6:+.0f} µs")
    if find_spec("traceml_ai"):
        script = (
            "import traceml_ai as traceml; from benchmarks.watching import *\n"
            "(loop := tiny()).run(200); plain = min(loop.run(300) for _ in range(9))\n"
            "traceml.init(mode='auto')\n"
            "print('added', min(loop.run(300, traceml.trace_step) for _ in range(9)) - plain)"
        )
        with tempfile.TemporaryDirectory() as folder:
            printed = under_traceml(script, folder)[0]
        row.append(f"{float(printed.partition('added')[2].split()[0]) * 1e6:+.0f} µs")
    print_table(["tiny model", "watched", "torch.profiler", "TraceML"][: len(row)], [row])
    print_target("a tiny step within 50 µs", row[1], added <= 50e-6)


def launch() -> None:
    script = (
        "import torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "for _ in range(9): model(torch.ones(2)).sum().backward()\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "script.py")).write_text(script)

        def whole(*words: str) -> float:
            command = [sys.executable, *words, str(file)]
            return seconds_for(lambda: subprocess.run(command, capture_output=True, check=True))

        pairs = [(whole(), whole("-m", "truelap", "run")) for _ in range(21)]
        plain, added = median(p for p, _ in pairs), median(w - p for p, w in pairs)
        row = [f"{plain:.2f} s", f"{added:+.2f} s"]
        if find_spec("traceml_ai"):
            row.append(f"{seconds_for(under_traceml, script, folder) - plain:+.1f} s")
    print_table(["plain launch", "truelap run", "TraceML"][: len(row)], [row])
    print_target("a launch within 0.5 s", row[1], added <= 0.5)


def memory() -> None:
    model, x, sizes = torch.nn.Identity(), torch.ones(1), []
    with truelap.watch() as w, torch.no_grad():
        for step in range(1, 10**6 + 1):
            with truelap.lap("step"):
                model(x)
            if step in (10**4, 10**5, 10**6):
                sizes.append(psutil.Process().memory_info().rss / 1e6)
    growth = [f"{size - sizes[0]:+.1f} MB" for size in sizes[1:]]
    print_table(["steps seen", "after 100,000", "after 1,000,000"], [[w.result.steps, *growth]])
    print_target("memory flat from step 10,000 on", growth[-1], sizes[-1] - sizes[0] < 10)


if __name__ == "__main__":
    for part in [on_gpu] if torch.cuda.is_available() else [memory, on_cpu, launch]:
        part()
