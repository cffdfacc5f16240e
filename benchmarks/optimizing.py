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
from benchmarks.common import print_table, print_target, seconds_for
from benchmarks.plain_script import DEVICE, ON_GPU, build, loss_of

MODELS = ["mlp", "resnet50", "vit", "gpt2", "generation"]
# What the usual remedies gained on an H100 with a slower host, when applied blindly.
BLIND = dict(zip(MODELS, (1.8, 2.1, 3.5, 5.5, 17.8), strict=True))


def python(*words, **options) -> str:
    return subprocess.run([sys.executable, *map(str, words)], check=True, **options).stdout


def printed_figure(*words) -> float:
    """The figure that a script prints last, such as its mean step by its own clock."""
    return float(python(*words, stdout=subprocess.PIPE).split()[-1])


def script(name: str, plan: Path) -> tuple[list[str], float]:
    words, (short, medium) = (plain_script.__file__, name), (40, 100)
    short, medium = (384, 256) if name == "generation" else (short, medium)
    began = time.perf_counter()
    python("-m", "truelap", "optimize", "-o", plan, *words, short)
    took, (found,) = time.perf_counter() - began, truelap.load(plan)
    runs = [("-m", "truelap", "run", "--apply", plan, *words, 500), (*words, medium)]
    # The host's speed varies from one process to the next, and it sets the MLP's pace.
    turns = [[printed_figure(*run) for run in runs] for _ in range(5 if name == "mlp" else 1)]
    (applied, plain), claimed = map(median, zip(*turns, strict=True)), found.speedup.median
    held, blind = plain / applied, plain / printed_figure(*words, medium, "blind")
    row = [name, f"{plain * 1e3:.1f} ms", f"{took:.0f} s"]
    row += [f"{gain:.2f}x" for gain in (claimed, held, blind)]
    print_target(f"{name} searched within 5 minutes", row[2], took <= 300)
    print_target(f"{name}'s claim holds within 10%", row[4], abs(held / claimed - 1) <= 0.1)
    print_target(f"{name} gains as much as blind remedies", row[3], claimed >= blind)
    if ON_GPU:
        print_target(f"{name} gains {BLIND[name]}x", row[3], claimed >= BLIND[name])
    return [*row, ", ".join(found.remedies)], claimed


def scripts(*names: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        found = [script(name, Path(folder, f"{name}.json")) for name in names or MODELS]
    rows, gains = zip(*found, strict=True)
    print_table(["script", "plain", "search", "claimed", "500 steps", "blind", "remedies"], rows)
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


def edited(name, model, batch, compiles: bool):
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


def by_hand(name: str) -> float:
    """The step of the faster version that is edited by hand: with compiling, or without."""
    fresh, batch = prepared(name)
    return min(seconds({c: edited(name, fresh(), batch, c) for c in (False, True)}).values())


def by_peer(name: str) -> float:
    """The step under pytorch-autotune. Of its modes of compiling it tries the one with graphs."""
    from pytorch_autotune import autotune

    fresh, batch = prepared(name)
    given = ({"input_ids": batch[0], "labels": batch[1]},) if name == "gpt2" else batch
    example = given[0] if name == "gpt2" else given
    tuned = autotune(fresh(), example, budget=300, cache=False, compile_modes=["reduce-overhead"])
    return seconds({"peer": partial(tuned.step, *given)})["peer"]


def prepared(name: str):
    """A function that makes copies of one model, and a batch that is on the device already."""
    from torchvision.models import resnet50

    torch.manual_seed(0)
    model, make_batch = build(name, dropout=0.0)
    model = resnet50() if ON_GPU and name == "resnet50" else model
    return partial(copy.deepcopy, model.to(DEVICE)), [t.to(DEVICE) for t in make_batch()]


def mean_call(call) -> float:
    wait = torch.cuda.synchronize if ON_GPU else lambda: None

    def timed(count: int) -> float:
        wait()
        return seconds_for(lambda: ([call() for _ in range(count)], wait())) / count

    return timed(max(3, int(0.2 / timed(2))))


def seconds(versions: dict) -> dict[str, float]:
    """In turns, so that the host's drift meets all alike."""
    for call in versions.values():
        for _ in range(6):
            call()
    turns = [{name: mean_call(call) for name, call in versions.items()} for _ in range(3)]
    return {name: median(turn[name] for turn in turns) for name in versions}


def callables(*names: str) -> None:
    rows, threads = [], torch.get_num_threads()
    for name in names or MODELS[:4]:
        fresh, batch = prepared(name)
        step = step_of(name, own := fresh())  # the lines to paste use these names
        optimizer = step.optimizer  # noqa: F841
        print(found := truelap.optimize(step, *batch, name=name))
        plain = partial(step_of(name, fresh()), *batch)
        times = seconds({"plain": plain, "found": partial(found.fn, *batch)})
        # These lines change global flags, so they come last.
        step = step_of(name, own := fresh())
        exec(found.code, later := {"step": step, "own": own, "optimizer": step.optimizer})
        times |= seconds({"pasted": partial(later["step"], *batch)})
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.benchmark = False
        torch.backends.cuda.enable_cudnn_sdp(True)
        torch.backends.cuda.enable_flash_sdp(True)
        torch.set_num_threads(threads)
        # Each in a process of its own, as they set flags and fill the compiler's caches.
        for rival in ("hand", "peer") if ON_GPU and find_spec("pytorch_autotune") else ("hand",):
            times[rival] = printed_figure("-m", __spec__.name, rival, name)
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
    part, *models = sys.argv[1:]
    if rival := {"hand": by_hand, "peer": by_peer}.get(part):
        print(rival(*models))
    else:
        {"scripts": scripts, "callables": callables}[part](*models)
