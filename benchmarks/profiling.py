"""Whether `profile` gives time and memory to the right places, and what that costs.

Run as `python -m benchmarks.profiling [PART...]`. "host" and "large" need no GPU. Compiling the
four models takes minutes; "compiled:ViT" does one.
"""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import truelap
from benchmarks.common import print_table, print_target, seconds_for
from benchmarks.profiled_models import Planted, Spend, real_model, step_of, transformer
from truelap.features.profiling.changes.analysis import changes

MODELS = "ResNet-50", "ViT", "GPT-2", "Llama"


def busy(microseconds: float) -> None:
    until = time.perf_counter() + microseconds / 1e6
    while time.perf_counter() < until:
        pass


def planted(spend: Spend, scale: float, device: str, allowed: Callable[[float], float]) -> None:
    times = [(1, 2), (5, 0.5), (0.2, 8), (3, 3)]
    model = nn.Sequential(*(Planted(spend, f * scale, b * scale) for f, b in times))
    x, incoming = torch.ones(8, device=device, requires_grad=True), torch.ones(8, device=device)
    found = truelap.profile(lambda: torch.autograd.grad(model(x), x, incoming))
    rows, worst = [], 0.0
    for name, layer in model.named_children():
        cost = found.modules[name]
        for way, truth, read in zip(
            ("forward", "backward"), layer.times, (cost.forward, cost.backward), strict=True
        ):
            rows.append((name, way, truth, f"{read * 1e6:.1f}"))
            worst = max(worst, abs(read * 1e6 - truth) / allowed(truth))
    print_table(["module", "pass", "planted µs", "profile µs"], rows)
    print_target(f"planted times on {device}", f"{worst:.2f} of the allowed error", worst <= 1)


def slower_layer(device: str, width: int, spend: Spend) -> None:
    """Each trial makes another layer's forward pass longer, by a fifth of its whole time."""
    model, x = transformer(device, width)
    step, right = step_of(model, lambda: model(x).sum()), []
    for name in ("7.linear1", "2.self_attn", "11.linear2", "4.linear1", "9.self_attn"):
        old, layer = truelap.profile(step), model.get_submodule(name)
        extra = 0.2e6 * old.modules[name].time
        hook = layer.register_forward_hook(lambda *_, extra=extra: spend(round(extra)) and None)
        first = [shift.name for shift in changes(old, truelap.profile(step)).modules[:1]]
        right.append(first == [name])
        hook.remove()
    print_target(
        f"a 20% slower layer is first in the diff, on {device}", f"{sum(right)} of 5", all(right)
    )


def peers_table(step: Callable[[], None]) -> None:
    options = dict.fromkeys(("with_stack", "record_shapes", "with_flops", "profile_memory"), True)
    with torch.profiler.profile(**options) as peer:
        step()
        torch.cuda.synchronize()
    peer.key_averages().table(sort_by="self_cuda_time_total")


def eager() -> None:
    steps, rows, seconds = {}, {}, {}
    for name in MODELS:
        model, loss_of = real_model(name)
        steps[name] = step = step_of(model, partial(loss_of, model))
        step(), step()
        with FlopCounterMode(display=False) as counter:
            step()
        torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated()
        print(found := truelap.profile(step, name=name), flush=True)
        # PyTorch's formula for attention ignores a causal mask, so attention is left out.
        flops = sum(cost.flops for op, cost in found.operators.items() if "attention" not in op)
        theirs = counter.get_flop_counts()["Global"]
        flops /= sum(count for op, count in theirs.items() if "attention" not in str(op))
        parts = sum(size for part, size in found.memory.items() if part != "peak")
        rows[name] = found.unattributed / found.total, abs(flops - 1), abs(parts / peak - 1)
        undisturbed = sum(found.step.samples) + 2 * found.step.median
        seconds[name] = [usual_seconds(lambda step=step: str(truelap.profile(step))), undisturbed]
    for name, step in steps.items():  # last, as the peer leaves CUPTI attached
        seconds[name].append(usual_seconds(partial(peers_table, step)))
    header = ["unattributed", "FLOPs off", "memory off", "profile s", "undisturbed s", "peer s"]
    table = [(name, *(f"{x:.3g}" for x in (*rows[name], *seconds[name]))) for name in MODELS]
    print_table(["model", *header], table)
    limits = {"unattributed": 0.01, "FLOPs against FlopCounterMode's": 0.01, "memory": 0.02}
    for (what, limit), figures in zip(
        limits.items(), zip(*rows.values(), strict=True), strict=True
    ):
        print_target(f"{what}, within {limit:.0%}", f"{max(figures):.2%}", max(figures) <= limit)
    ratios = [own / (undisturbed + peer) for own, undisturbed, peer in seconds.values()]
    figures = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print_target("time over the peer's plus the undisturbed steps", figures, max(ratios) <= 1)


def usual_seconds(fn: Callable[[], object]) -> float:
    return median(seconds_for(fn) for _ in range(5))


def compiled(names: tuple[str, ...]) -> None:
    for name in names:
        model, loss_of = real_model(name)
        step = step_of(model, partial(loss_of, torch.compile(model)))
        step(), step()
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        print(found := truelap.profile(step, name=f"{name}, compiled"), flush=True)
        assert graphs == torch._dynamo.utils.counters["stats"]["unique_graphs"]
        share, whole = found.unattributed / found.total, found.modules[""].unsplit / found.total
        fused = sum(cost.unsplit for cost in found.modules.values()) / found.total
        figures = f"{share:.1%}, and {whole:.1%} only to the whole model ({fused:.1%} is fused)"
        print_target(f"{name} compiled: at most 10% unattributed", figures, share <= 0.1)


def large() -> None:
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4000)))
    x = torch.ones(2, 4)
    model(x).sum().backward()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = truelap.profile(lambda: model(x).sum().backward())
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6
    calls = sum(cost.calls for cost in found.operators.values())
    print_target(f"{calls:,.0f} operators in under 500 MB", f"{grown:.0f} MB", grown < 500)


def main(parts: list[str]) -> None:
    for part in parts or ["large", "host", "planted", "compiled", "eager"]:
        name, _, which = part.partition(":")
        if name == "host":
            planted(busy, 1000, "cpu", lambda truth: max(0.05 * truth, 300))
            slower_layer("cpu", 128, busy)
        elif name == "planted":
            from benchmarks.workloads import spinner

            planted(spin := spinner(), 100, "cuda", lambda truth: 0.02 * truth + 2)
            slower_layer("cuda", 1024, spin)
        elif name == "compiled":
            compiled((which,) if which else MODELS)
        else:
            {"eager": eager, "large": large}[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
