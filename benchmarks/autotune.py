"""Autotuning a Triton matmul: time spent measuring, and how good the pick is.

Picks are judged twice. torch.profiler times each configuration's kernel from a cold cache, in many
interleaved rounds; that is the target's judge. Triton's do_bench, over all of its trials, is shown
too, though it varies by more than the 1% in question.
"""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
import triton
import triton.language as tl

import truelap
from benchmarks.common import print_table, print_target

TRIALS, ROUNDS = 5, 100
TILES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8)]
CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, warps, stages)
    for rows, columns, warps in TILES
    for depth in (32, 64)
    for stages in (3, 4)
]


@triton.jit
def matmul(a, b, out, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inner = tl.arange(0, DEPTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, n, DEPTH):
        left = tl.load(a + rows * n + start + inner[None, :])
        right = tl.load(b + (start + inner[:, None]) * n + columns)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + columns, total.to(tl.float16))


def tune(arguments, do_bench):
    n = arguments[-1]
    tuner = triton.autotune(CONFIGS, key=["n"], do_bench=do_bench)(matmul)
    tuner[lambda meta: (n // meta["ROWS"], n // meta["COLUMNS"])](*arguments)
    return tuner


def compile_all(arguments) -> None:
    def build(config):
        matmul.warmup(*arguments, grid=(1,), **config.all_kwargs())

    build(CONFIGS[0])
    with ThreadPoolExecutor() as pool:
        list(pool.map(build, CONFIGS))
    tune(arguments, truelap.do_bench)  # loads each binary, and is truelap's first use


def profiled_times(arguments) -> dict[triton.Config, float]:
    n, larger_than_l2 = arguments[-1], torch.ones(1 << 26, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for config in CONFIGS * ROUNDS:
            larger_than_l2.sum()
            grid = n // config.kwargs["ROWS"], n // config.kwargs["COLUMNS"]
            matmul[grid](*arguments, **config.all_kwargs())
            torch.cuda.synchronize()
    runs = sorted(
        (e for e in profile.events() if e.name == "matmul"), key=lambda e: e.time_range.start
    )
    assert len(runs) == len(CONFIGS) * ROUNDS
    return {
        c: median(e.device_time for e in runs[i :: len(CONFIGS)]) for i, c in enumerate(CONFIGS)
    }


def worst_pick(tuners, judged: dict[triton.Config, float]) -> float:
    return max(judged[tuner.best_config] for tuner in tuners) / min(judged.values()) - 1


def main() -> None:
    trials = {}
    for n in (1024, 2048, 4096):
        a, b, out = (torch.randn(n, n, device="cuda", dtype=torch.float16) for _ in range(3))
        arguments = a, b, out, n
        compile_all(arguments)
        torch.testing.assert_close(out, a @ b, rtol=0.01, atol=0.2)
        pairs = [(tune(arguments, None), tune(arguments, truelap.do_bench)) for _ in range(TRIALS)]
        trials[n] = arguments, *zip(*pairs, strict=True)

    rows, shares, losses = [], [], []
    for n, (arguments, theirs, ours) in trials.items():
        profiled = profiled_times(arguments)
        by_triton = {c: median(tuner.configs_timings[c][0] for tuner in theirs) for c in CONFIGS}
        spent = [median(tuner.bench_time for tuner in side) for side in (theirs, ours)]
        shares.append(spent[1] / spent[0])
        losses.append(worst_pick(ours, profiled))
        picks = (
            f"{worst_pick(side, profiled):.2%} / {worst_pick(side, by_triton):.2%}"
            for side in (theirs, ours)
        )
        times = f"{spent[0]:.2f} s", f"{spent[1]:.2f} s ({shares[-1]:.3f})"
        rows.append([n, f"{min(profiled.values()):.1f} µs", *times, *picks])
    header = ["Size", "Best kernel", "Triton measures", "truelap measures"]
    print_table([*header, "Triton's worst pick", "truelap's worst pick"], rows)
    share, loss = max(shares), max(losses)
    print_target(f"{len(CONFIGS)} configurations in 1/5 of the time", f"{share:.3f}", share <= 0.2)
    print_target("pick within 1% of the best", f"{loss:.2%} at worst", loss <= 0.01)


if __name__ == "__main__":
    main()
