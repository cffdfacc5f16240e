"""Train a small CNN on JPEG files: find the slow stage, sweep the workers, and cure the wait.

`python jpeg_training.py` shows all three. The same loop also serves the two commands:

    truelap run jpeg_training.py --plain
    truelap loader jpeg_training.py:make
"""

import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset

import truelap

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, FILES = (64, 64) if DEVICE == "cuda" else (16, 16)
FOLDER = Path(tempfile.gettempdir(), f"truelap-example-jpegs-{os.getuid()}")


class Blur:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(2))


class Resize:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.resize((64, 64))


def to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


class Stripes(Dataset):
    """Noisy pictures of stripes, which run one way or the other."""

    def __init__(self, transforms: list) -> None:
        self.transforms = transforms
        FOLDER.mkdir(exist_ok=True)
        noise, wave = np.random.default_rng(0), np.sin(np.arange(256) / 6)
        for number in range(FILES):
            stripes = wave[:, None, None] if number % 2 else wave[None, :, None]
            pixels = 128 + 60 * stripes + noise.normal(0, 15, (256, 256, 3))
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(FOLDER / f"{number}.jpg")

    def __len__(self) -> int:
        return 1000 * BATCH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        sample = Image.open(FOLDER / f"{index % FILES}.jpg").convert("RGB")
        for transform in self.transforms:
            sample = transform(sample)
        return sample, index % 2


def make(transforms: list | None = None, **settings: object) -> tuple[DataLoader, object]:
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)),
    ).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch: list[torch.Tensor]) -> None:
        images, labels = (part.to(DEVICE, non_blocking=True) for part in batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    dataset = Stripes(transforms or [Blur(), Resize(), to_tensor])
    return DataLoader(dataset, BATCH, shuffle=True, **settings), step


def train(loader: DataLoader, step: object, steps: int = 15) -> None:
    for batch in islice(loader, steps):
        step(batch)


def watched(name: str, loader: DataLoader, step: object) -> None:
    with truelap.watch(name) as w:
        train(loader, step, 15 + 4 * loader.num_workers)
    print(w.result, end="\n\n")


if __name__ == "__main__" and "--plain" in sys.argv:
    train(*make(), steps=50)
elif __name__ == "__main__":
    watched("as written", *make())

    # More workers shorten the wait, until they take the cores that training needs.
    cores = len(os.sched_getaffinity(0))
    sweep = sorted({0, cores // 4, cores // 2, cores, 2 * cores})
    print(truelap.tune_loader(*make(), budget=30, workers=sweep, name="sweep"), end="\n\n")

    # The cure: blur after shrinking, and tune workers and threads together.
    cheaper = [Resize(), Blur(), to_tensor]
    tuning = truelap.tune_loader(*make(cheaper), budget=30, name="blur after resizing")
    print(tuning, end="\n\n")
    torch.set_num_threads(tuning.threads)
    watched("cured", *make(cheaper, **tuning.best))
