"""What `optimize` gains with its default settings: for whole scripts, and for steps as callables.

The arguments are "scripts" or "callables", and then the names of models, by default all.
"""

import copy
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median

import torch

import truelap
from benchmarks import plain_script
from benchmarks.common import print_table, print_target
from benchmarks.plain_script import DEVICE, ON_GPU, build, loss_of

# What autocast, channels-last, fused AdamW and compiling with CUDA graphs gained on an H100, when
# applied blindly. For generation it was a static cache, without cuDNN's attention.
BLIND = {"mlp": 1.8, "resnet50": 2.1, "vit": 3.5, "gpt2": 5.5, "generation": 17.8}


def command(*words) -> object:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "result.json")
        line = [sys.executable, "-m", "truelap", words[0], "-o", saved, *map(str, words[1:])]
        subprocess.run(line, check=True, capture_output=words[0] == "run")
        return truelap.load(saved)[0]


def scripts(*names: str) -> None:
    rows, gains = [], []
    for name in names or BLIND:
        began = time.perf_counter()
        found = command("optimize", plain_script.__file__, name, 40)
        took, claimed = time.perf_counter() - began, found.speedup.median
        with tempfile.TemporaryDirectory() as folder:
            found.save(plan := Path(folder, "plan.json"))
            runs = (
                command("run", *f, plain_script.__file__, name, 500)
                for f in ([], ["--apply", plan])
            )
            before, after = (run.step.mean for run in runs)
        gains.append(claimed)
        held = before / after
        rows.append(
            [name, f"{took:.0f} s", f"{claimed:.2f}x", f"{held:.2f}x", ", ".join(found.remedies)]
        )
        print_target(f"{name} searched within 5 minutes", rows[-1][1], took <= 300)
        print_target(
            f"{name}'s claim holds within 10%", rows[-1][3], abs(held / claimed - 1) <= 0.1
        )
        if ON_GPU:
            print_target(f"{name} gains {BLIND[name]}x", rows[-1][2], claimed >= BLIND[name])
    print_table(["script", "search", "claimed", "over 500 steps", "remedies"], rows)
    if ON_GPU and not names:
        print_target("a mean of 5x", f"{geometric_mean(gains):.1f}x", geometric_mean(gains) >= 5)


def step_of(name, model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, **options)

    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(name, model, x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step.optimizer = optimizer
    return step


def by_hand(name, model, batch, compiles: bool):
    """Every usual remedy. On a CPU that leaves out bfloat16 and the graph."""
    model.to(memory_format=torch.channels_last)
    model.forward = torch.compile(model.forward) if compiles else model.forward
    if not ON_GPU:
        return partial(step_of(name, model, fused=True), *batch)
    model.forward = torch.autocast("cuda", torch.bfloat16, cache_enabled=False)(model.forward)
    step, side = step_of(name, model, fused=True, capturable=True), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(*batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(*batch)
    return lambda keeps_alive=step: graph.replay()


def by_peer(name, model, batch):
    from pytorch_autotune import autotune

    given = ({"input_ids": batch[0], "labels": batch[1]},) if name == "gpt2" else batch
    return partial(autotune(model, given[0] if name == "gpt2" else given, cache=False).step, *given)


def seconds(versions: dict) -> dict[str, float]:
    """In turns, so that the host's drift meets all alike."""
    for call in versions.values():
        for _ in range(6):
            call()
    turns = [
        {n: truelap.bench(call, budget=0.5).pipelined.median for n, call in versions.items()}
        for _ in range(5)
    ]
    return {name: median(turn[name] for turn in turns) for name in versions}


def callables(*names: str) -> None:
    rows, threads = [], torch.get_num_threads()
    for name in names or list(BLIND)[:4]:
        torch.manual_seed(0)
        model, make_batch = build(name, dropout=0.0, layers=24)
        batch, fresh = (
            [t.to(DEVICE) for t in make_batch()],
            partial(copy.deepcopy, model.to(DEVICE)),
        )
        step = step_of(name, own := fresh())  # the lines to paste use these names
        optimizer = step.optimizer  # noqa: F841
        print(found := truelap.optimize(step, *batch, name=name))
        versions = {
            "plain": partial(step_of(name, fresh()), *batch),
            "found": partial(found.fn, *batch),
        }
        versions |= {f"hand {c}": by_hand(name, fresh(), batch, c) for c in (False, True)}
        times = seconds(versions)
        # These two change global flags, so they come last.
        step = step_of(name, own := fresh())
        exec(found.code, later := {"step": step, "own": own, "optimizer": step.optimizer})
        times |= seconds({"pasted": partial(later["step"], *batch)})
        if ON_GPU and find_spec("pytorch_autotune"):
            times |= seconds({"peer": by_peer(name, fresh(), batch)})
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.benchmark = False
        torch.set_num_threads(threads)
        times["hand"] = min(times["hand False"], times["hand True"])
        gains = {key: times["plain"] / time for key, time in times.items()}
        shown = [
            f"{gains[key]:.2f}x" if key in gains else ""
            for key in ("found", "pasted", "hand", "peer")
        ]
        rows.append(
            [name, f"{times['plain'] * 1e3:.1f} ms", f"{found.speedup.median:.2f}x", *shown]
        )
        print_target(
            f"{name} within 10% of edits by hand", shown[0], gains["found"] >= 0.9 * gains["hand"]
        )
        print_target(
            f"{name}'s pasted lines gain as much", shown[1], gains["pasted"] >= 0.9 * gains["found"]
        )
        if "peer" in gains:
            print_target(
                f"{name} ahead of pytorch-autotune", shown[3], gains["found"] > gains["peer"]
            )
    print_table(["step", "plain", "claimed", "o.fn", "o.code", "by hand", "pytorch-autotune"], rows)


if __name__ == "__main__":
    {"scripts": scripts, "callables": callables}[sys.argv[1]](*sys.argv[2:])
