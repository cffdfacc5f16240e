"""Whether `watch` places a lasting change of speed, and spares healthy runs on a noisy host."""

import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.utils.data import DataLoader

import truelap
from benchmarks.common import print_table, print_target
from truelap.results import findings

NEW = {
    kind.code for kind in (*findings.NAMED_CAUSES, findings.speed_changed, findings.oversubscribed)
}
# A neighbour that computes and allocates in bursts of a few milliseconds to a second.
NEIGHBOUR = """
import random, time
while True:
    end = time.time() + random.choice([0.003, 0.03, 0.3, 1]) * random.random()
    while time.time() < end: bytearray(8 << 20)
    time.sleep(random.choice([0.003, 0.03, 0.3, 1]) * random.random())
"""


@contextmanager
def noisy_host(neighbours: int) -> Iterator[None]:
    started = [subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) for _ in range(neighbours)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def train(steps: int, width: int, pause: Callable[[int], float], every: int = 1, epochs: int = 1):
    """A real loop, with a pause in it that stands for a wait for a GPU."""
    layers = torch.nn.Linear(64, width), torch.nn.GELU(), torch.nn.Linear(width, 64)
    model = torch.nn.Sequential(*layers)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    batches = DataLoader(torch.randn(steps // epochs, 32, 64), None)
    with truelap.watch() as w:
        for _ in range(epochs):
            for x in batches:
                (loss := model(x).square().mean()).backward()
                losses.append(loss.item())
                if len(losses) % every == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                time.sleep(pause(len(losses) - 1))
    return w.result


def planted(draw: random.Random) -> bool:
    """A step of about 10 ms, with 3% of jitter, becomes 20% longer or shorter."""
    steps, usual = draw.choice([60, 100, 200]), train(12, 64, lambda _: 0.008).step.median
    at, more = draw.randrange(steps // 4, steps * 17 // 20), draw.choice([0.2, 0.2, -0.2]) * usual
    run = train(steps, 64, lambda i: draw.gauss(0.008, 0.0003) + more * (i >= at))
    found = [f.evidence["step"] for f in run.findings if f.code == findings.speed_changed.code]
    return len(found) == 1 and abs(found[0] - at) <= 3


def healthy(draw: random.Random) -> set[str]:
    pause = draw.choice([0, 0, 0.002, 0.008])
    options = {"every": draw.choice([1, 1, 4]), "epochs": draw.choice([1, 1, 4])}
    run = train(draw.choice([60, 120, 400]), draw.choice([64, 2048]), lambda _: pause, **options)
    if found := [finding for finding in run.findings if finding.code in NEW]:
        print(*(finding.message for finding in found), sep="\n")
    return {finding.code for finding in found}


def main(runs: int) -> None:
    torch.set_num_threads(1)
    draw, rows = random.Random(0), []
    for name, neighbours in (("quiet", 0), ("two busy neighbours", 2)):
        with noisy_host(neighbours):
            placed = sum(planted(draw) for _ in range(runs // 2))
            found = [healthy(draw) for _ in range(runs)]
        codes = Counter(code for codes in found for code in codes)
        rows.append(
            [name, f"{placed} of {runs // 2}", f"{sum(map(bool, found))} of {runs}", dict(codes)]
        )
        if not neighbours:
            print_target("95% placed within 3 steps", rows[-1][1], placed >= 0.95 * (runs // 2))
    print_table(["host", "changes placed", "healthy runs with a finding", "codes"], rows)
    print_target(
        "at most 1% of healthy runs on a noisy host",
        rows[-1][2],
        sum(map(bool, found)) <= 0.01 * runs,
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
