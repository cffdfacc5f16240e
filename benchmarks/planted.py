"""Planted delays in a training loop, as truelap, torch.profiler and TraceML recover them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from torch.utils.data import DataLoader

import truelap
from benchmarks.common import print_table, print_target

GPU = torch.cuda.is_available()
ON_HOST = {"data": 20, "forward": 10, "backward": 8, "optimizer": 6, "other": 15}
ON_GPU = {"forward": 10, "backward": 8, "optimizer": 6, "other": 2}
STEPS, WARM_UP = 60, 10


def burn(milliseconds: float) -> None:
    until = time.perf_counter() + milliseconds / 1e3
    while time.perf_counter() < until:
        pass


def train(plants: dict[str, float], spend: Callable, around_step: Callable = nullcontext) -> dict:
    """Returns each phase's time on the host, by timers placed by hand."""

    def plant(phase: str) -> None:
        if plants.get(phase):
            spend(plants[phase])

    class Samples(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return STEPS

        def __getitem__(self, index: int) -> torch.Tensor:
            plant("data")
            return torch.ones(4)

    class Model(torch.nn.Linear):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            plant("forward")
            (y := super().forward(x).sum()).register_hook(lambda _: plant("backward"))
            return y

    class Optimizer(torch.optim.SGD):
        def step(self) -> None:
            plant("optimizer")
            super().step()

    model = Model(4, 4, device="cuda" if GPU else "cpu")
    optimizer = Optimizer(model.parameters(), 1e-6)
    now, stamps = time.perf_counter, []
    for x in DataLoader(Samples()):
        stamps.append(now())
        with around_step(model):
            loss = model(x.to(model.weight.device))
            stamps.append(now())
            loss.backward()
            stamps.append(now())
            optimizer.step()
            stamps.append(now())
        plant("other")
        stamps.append(now())
    gaps = [later - earlier for earlier, later in pairwise(stamps[5 * WARM_UP - 1 :])]
    return {phase: fmean(gaps[i::5]) for i, phase in enumerate(ON_HOST)}


def watched(plants: dict[str, float], spend: Callable, on_gpu: bool) -> dict[str, float]:
    with truelap.watch() as w:
        train(plants, spend)
    return w.result.device.phases if on_gpu else w.result.phases


def profiled() -> dict[str, float]:
    """Its labelled regions; forward and the rest have none."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(ON_HOST, burn)
    labels = {"data": "enumerate(DataLoader)", "optimizer": "Optimizer.step#Optimizer"}
    labels["backward"] = "autograd::engine::evaluate_function"
    events = profile.key_averages()
    return {
        phase: sum(e.cpu_time_total for e in events if e.key.startswith(label)) / STEPS / 1e6
        for phase, label in labels.items()
    }


def under_traceml(script: str, folder: str) -> tuple[str, dict]:
    """What the script printed, and TraceML's summary."""
    Path(folder, "script.py").write_text(script)
    launcher = "import sys; from traceml_ai.launcher.cli import main; sys.exit(main())"
    options = ["--logs-dir", folder, "--no-save-training-output"]
    command = [sys.executable, "-c", launcher, "run", *options, f"{folder}/script.py"]
    paths = filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}  # the script imports benchmarks
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=settings)
    if done.returncode:  # or the peer would seem to have found nothing
        raise RuntimeError(f"TraceML's run failed:\n{done.stderr}")
    summary = next(Path(folder).glob("*/final_summary.json"), None)
    return done.stdout, json.loads(summary.read_text()) if summary else {}


def by_traceml() -> dict[str, float]:
    """It sees no step of the unchanged script, so the model's part is put in its wrapper."""
    script = (
        "import traceml_ai as traceml; traceml.init(mode='auto')\n"
        "from benchmarks.planted import *; train(ON_HOST, burn, traceml.trace_step)"
    )
    with tempfile.TemporaryDirectory() as folder:
        summary = under_traceml(script, folder)[1]
    means = summary.get("step_time", {}).get("global", {}).get("average", {})
    names = {"data": "input_wait", "other": "residual"}
    found = {phase: means.get(f"{names.get(phase, phase)}_ms") for phase in ON_HOST}
    return {phase: value / 1e3 for phase, value in found.items() if value is not None}


def recover(plants: dict[str, float], spend: Callable, on_gpu: bool, peers: dict) -> None:
    """A phase also holds the loop's own work, so what counts is its growth when delays double."""
    single = watched(plants, spend, on_gpu)
    double = watched({phase: 2 * planted for phase, planted in plants.items()}, spend, on_gpu)
    rows, misses = [], []
    for phase, planted in plants.items():
        found = 1e3 * (double[phase] - single[phase])
        misses.append(abs(found - planted) / max(0.05 * planted, 0.3))
        others = (f"{1e3 * p[phase]:.2f}" if phase in p else "none" for p in peers.values())
        rows.append([phase, planted, f"{found:.2f}", f"{1e3 * single[phase]:.2f}", *others])
    print_table(["phase", "planted, ms", "recovered", "whole phase: truelap", *peers], rows)
    what = f"delays on the {'GPU' if on_gpu else 'host'} within 5% or 0.3 ms"
    print_target(what, f"{max(misses):.0%} of that margin at worst", max(misses) <= 1)


def main() -> None:
    torch.set_num_threads(1)
    if GPU:
        from benchmarks.workloads import spinner

        spin = spinner()
        recover(ON_GPU, lambda milliseconds: spin(1e3 * milliseconds), True, {})
    peers = {"TraceML": by_traceml()} if find_spec("traceml_ai") else {}
    by_hand = train(ON_HOST, burn)
    recover(
        ON_HOST, burn, False, {"by hand, unwatched": by_hand, "torch.profiler": profiled(), **peers}
    )


if __name__ == "__main__":
    main()
