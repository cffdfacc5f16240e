"""The CUDA-graph time that `explain` gives, against a graph captured and timed by hand."""

import time
from collections.abc import Callable, Iterator
from statistics import median

import torch
from torch import nn

import truelap
from benchmarks.common import print_table, print_target
from examples.models import alexnet, ready, resnet50, shufflenet_v2


def by_hand(fn: Callable[[], object]) -> float:
    """PyTorch's recipe, and then a plain synchronised loop."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            fn()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn()

    def loop() -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(100):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / 100

    return median(loop() for _ in range(5))


def workloads() -> Iterator[tuple[str, Callable[[], object]]]:
    tiny = torch.ones(64, device="cuda")
    yield "100 tiny adds", lambda: [tiny + 1 for _ in range(100)]
    for build in (alexnet, shufflenet_v2, resnet50):
        model, image = ready(build())
        yield f"{build.__name__}, batch 1", lambda model=model, image=image: model(image)

    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).cuda()
    optimizer = torch.optim.Adam(layer.parameters(), capturable=True)
    tokens = torch.randn(4, 32, 128, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        layer(tokens).square().mean().backward()
        optimizer.step()

    yield "transformer layer, training step", step


def main() -> None:
    rows, errors = [], []
    for name, fn in workloads():
        timing = truelap.bench(fn, explain=True)
        if timing.graph is None:
            print(timing)
            errors.append(float("inf"))
            continue
        times = timing.pipelined.median, timing.graph.pipelined.median, by_hand(fn)
        errors.append(times[1] / times[2] - 1)
        rows.append((name, *(f"{1e6 * t:.0f} µs" for t in times), f"{errors[-1]:+.1%}"))
    print_table(("Workload", "Eager", "Predicted", "By hand", "Error"), rows)
    worst = max(map(abs, errors))
    print_target("within 10%", f"{worst:.1%} at worst", worst <= 0.1)


if __name__ == "__main__":
    main()
