"""Programs for `optimize`, of which the first seven are built so that some remedy breaks them.

Each function returns a callable, and a function that makes arguments for its nth call.
"""

import random

import torch
from torch import nn


def _mlp(width: int = 256) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))


def _rows(device: str, width: int = 256):
    return lambda n: (torch.randn(64, width, device=device),)


def _training(model: nn.Module, loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-4)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def cancellation(device: str):
    """The difference of two nearly equal layers."""
    one, other = nn.Linear(256, 256).to(device).eval(), nn.Linear(256, 256).to(device).eval()
    other.load_state_dict({k: v * (1 + 1e-4) for k, v in one.state_dict().items()})
    return (lambda x: (one(x) - other(x)) * 1e4), _rows(device)


def distances(device: str):
    """Squared distances between points that are far from the origin, by a matrix product."""

    def squared(x):
        lengths = x.square().sum(1)
        return lengths[:, None] + lengths - 2 * x @ x.T

    return squared, lambda n: (torch.randn(64, 256, device=device) + 30,)


def small_residual(device: str):
    """A training step whose model nearly fits already, so its loss is a small difference."""
    model, teacher = _mlp().to(device), _mlp().to(device).requires_grad_(False)
    teacher.load_state_dict({k: v * (1 + 1e-4) for k, v in model.state_dict().items()})
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def batch(n):
        x = torch.randn(64, 256, device=device)
        return x, teacher(x)

    return _training(model, lambda x, y: (model(x) - y).square().sum(), optimizer), batch


def overflow(device: str):
    """Products beyond float16's range, and an exponential that bfloat16's rounding ruins."""
    layer = nn.Linear(256, 256).to(device).eval()
    return (lambda x: torch.cos(layer(x * 1e5) / 100)), _rows(device)


def branching(device: str):
    """Control flow that depends on the data, and on Python's random numbers."""
    left, right = _mlp().to(device).eval(), _mlp().to(device).eval()

    def choose(x):
        x = left(x) if x[0, 0] > 0 else right(x)
        return x * 2 if random.random() < 0.5 else x

    return choose, _rows(device)


class _Annealed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.calls, self.seen = _mlp(), 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.mean().detach())
        return self.body(x) / self.calls


def side_effects(device: str):
    """A forward pass that counts its calls, and keeps a value from each."""
    model = _Annealed().to(device)
    return _training(model, lambda x: model(x).square().mean()), _rows(device)


class _Flattening(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 16, 3), nn.Linear(16 * 14 * 14, 10)

    def forward(self, x):
        return self.head(self.convolution(x).view(len(x), -1))


def changing_shapes(device: str):
    """Batches of changing size, and a `view` that needs the usual layout."""
    model = _Flattening().to(device).eval()
    return model, lambda n: (torch.randn(8 + n % 5, 3, 16, 16, device=device),)


def transformer(device: str):
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(100, 64), encoder, nn.Linear(64, 100)).to(device)
    step = _training(model, lambda x: nn.functional.cross_entropy(model(x).mT, x.roll(1, 1)))
    return step, lambda n: (torch.randint(100, (8, 32), device=device),)


def normalised_convolutions(device: str):
    """Each bias has a gradient of zero, as a normalisation follows it."""
    blocks = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(3)]
    layers = (layer for block in blocks for layer in block)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)).to(device)
    step = _training(model, lambda x, y: nn.functional.cross_entropy(model(x), y))
    return step, lambda n: (
        torch.randn(16, 16, 8, 8).to(device),
        torch.randint(10, (16,)).to(device),
    )


def inference(device: str):
    return _mlp().to(device).eval(), _rows(device)


FRAGILE = [
    *(cancellation, distances, small_residual, overflow),
    *(branching, side_effects, changing_shapes),
]
SOUND = [transformer, normalised_convolutions, inference]
