"""The loader tuner against an exhaustive grid, on three pipelines.

The grid's trials are the tuner's own, and as long. Its best is partly luck, so its first three and
the tuner's pick are then timed in turn, in a plain loop.
"""

import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import truelap
from benchmarks.common import print_table, print_target
from examples import jpeg_training
from truelap.features.loaders import portable, search, tuner
from truelap.features.loaders.result import Settings
from truelap.features.loaders.trial import TrialRunner
from truelap.features.loaders.trial_process import TrialProcess

BUDGET = 30
DEVICE = jpeg_training.DEVICE


class Remote(Dataset):
    """Each sample waits for storage, and is large."""

    def __len__(self) -> int:
        return 32 * 24

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(1e-3)
        return torch.empty(3, 128, 128).fill_(index % 2), index % 2


class Tokens(Dataset):
    """Pure Python, and little of it."""

    def __len__(self) -> int:
        return 32 * 24

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.tensor([hash(f"{index} {word}") % 999 for word in range(512)]), index % 2


def classifying(dataset: Dataset, *layers: nn.Module) -> tuple[DataLoader, object]:
    model = nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(batch: list[torch.Tensor]) -> None:
        x, labels = (part.to(DEVICE, non_blocking=True) for part in batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return DataLoader(dataset, 32, shuffle=True), step


def jpegs() -> tuple[DataLoader, object]:
    stages = [jpeg_training.Resize(), jpeg_training.Blur(), jpeg_training.to_tensor]
    loader, step = jpeg_training.make(stages)
    return DataLoader(loader.dataset, 32, shuffle=True), step


def storage() -> tuple[DataLoader, object]:
    convolutions = (nn.Conv2d(width, 128, 3) for width in (3, 128, 128, 128))
    return classifying(Remote(), *convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def text() -> tuple[DataLoader, object]:
    block = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return classifying(
        Tokens(),
        nn.Embedding(999, 512),
        block,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(1, 2),
    )


def grid(own: Settings, cores: int) -> set[Settings]:
    return {
        search.with_workers(Settings(n, ahead, pin and DEVICE == "cuda", keep, threads), n)
        for n in (0, 1, *(cores * share // 8 for share in (1, 2, 3, 4, 6, 8)))
        for ahead, pin, keep, threads in product((2, 4), *[(False, True)] * 2, (1, own.threads))
    }


def plain_loop(loader: DataLoader, step: object, settings: Settings) -> float:
    """A step's share of whole epochs, or the steady step of a long one."""
    torch.set_num_threads(settings.threads)
    batches = DataLoader(loader.dataset, 32, shuffle=True, **settings.loader_arguments())
    times = []
    for _ in range(1 if len(batches) > 1000 else 3):
        times.append(time.perf_counter())
        for number, batch in enumerate(batches, 1):
            step(batch)
            if number in (48, 288):
                times.append(time.perf_counter())
            if number == 288:
                return (times[2] - times[1]) / 240
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    return (time.perf_counter() - times[1]) / (2 * len(batches))


def compare(make: object) -> list:
    loader, step = make()
    began = time.perf_counter()
    tuning = truelap.tune_loader(loader, step, BUDGET)
    tuned, began, times = time.perf_counter() - began, time.perf_counter(), {}
    print(tuning, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        portable.pack(loader, step, file := Path(folder, "subject"))
        with closing(TrialProcess(partial(portable.unpack, file), 60)) as process:
            for settings in grid(tuning.own, tuning.environment["cores"]):
                measured = process.call(
                    TrialRunner.measure, settings, tuner.trial_length(BUDGET), False
                )
                times[settings] = measured.trial.step
                if len(times) % 10 == 0:
                    share = tuned / (time.perf_counter() - began)
                    print(
                        f"{len(times)} of the grid; the tuner took {share:.2f} of this", flush=True
                    )
    searched, pick = time.perf_counter() - began, tuning.winner.settings
    finalists = dict.fromkeys([pick, *sorted(times, key=times.__getitem__)[:3]])
    rounds = [[plain_loop(loader, step, settings) for settings in finalists] for _ in range(3)]
    medians = dict(zip(finalists, map(median, zip(*rounds, strict=True)), strict=True))
    torch.set_num_threads(tuning.own.threads)
    print(
        *(f"{t * 1e3:.2f} ms ({times.get(s, 0) * 1e3:.2f}) {s}" for s, t in medians.items()),
        sep="\n",
    )
    behind = medians[pick] / min(medians.values()) - 1
    print(f"tuner {tuned:.0f} s, grid {searched:.0f} s, {behind:.1%} behind", flush=True)
    return [make.__name__, len(tuning.trials), tuned, len(times), searched, behind]


def main() -> None:
    wanted = [make for make in (jpegs, storage, text) if make.__name__ in sys.argv[1:]]
    rows = [compare(make) for make in wanted or (jpegs, storage, text)]
    print_table(
        ["pipeline", "tuner", "grid", "share of its time", "behind its best"],
        (
            [
                name,
                f"{n} trials, {ours:.0f} s",
                f"{m}, {all_:.0f} s",
                f"{ours / all_:.2f}",
                f"{gap:.1%}",
            ]
            for name, n, ours, m, all_, gap in rows
        ),
    )
    share, behind = max(row[2] / row[4] for row in rows), max(row[5] for row in rows)
    print_target("within 5% of the grid's best", f"{behind:.1%} at worst", behind <= 0.05)
    print_target("in 1/4 of its time", f"{share:.2f} at worst", share <= 0.25)


if __name__ == "__main__":
    main()
