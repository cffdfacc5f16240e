"""The search in `truelap demo`: a training step of a small convolutional network."""

from truelap.backends import pytorch
from truelap.features.optimization.api import optimize
from truelap.features.optimization.result import Optimization

_BUDGET = {"cpu": 20, "gpu": 90}  # seconds; a trial on a GPU has to start PyTorch anew


def optimized_network() -> Optimization:
    import torch
    from torch import nn

    device = pytorch.usable_accelerator() or "cpu"
    blocks = [(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 1, 1)) for _ in range(4)]
    layers = (layer for block in blocks for layer in block)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 12 * 12, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    batch = torch.randn(8, 16, 12, 12, device=device), torch.randint(10, (8,), device=device)
    budget = _BUDGET["cpu" if device == "cpu" else "gpu"]
    return optimize(step, *batch, budget=budget, name="a training step of a small network")
