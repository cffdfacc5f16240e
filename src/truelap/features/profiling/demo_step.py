"""The profile in `truelap demo`: a training step of a small transformer."""

from truelap.backends import pytorch
from truelap.features.profiling.api import profile
from truelap.features.profiling.result import Profile

_BLOCKS = 6  # enough to show how repeated blocks are folded


def profiled_transformer() -> Profile:
    import torch
    from torch import nn

    device = pytorch.usable_accelerator() or "cpu"
    width, batch = (128, 2) if device == "cpu" else (1024, 32)
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(block, _BLOCKS, enable_nested_tensor=False).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randn(batch, 128, width, device=device)

    def step() -> None:
        optimizer.zero_grad()
        model(tokens).square().mean().backward()
        optimizer.step()

    return profile(step, name=f"a training step of a {_BLOCKS}-block transformer")
