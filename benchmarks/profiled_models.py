"""Models and training steps for profiling: with planted times, and as people use them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Spend = Callable[[float], object]  # keeps the host or the GPU busy for so many µs


class Planted(nn.Module):
    """A layer whose forward and backward passes take known times, in µs."""

    def __init__(self, spend: Spend, forward: float, backward: float) -> None:
        super().__init__()

        class Delay(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
                spend(forward)
                return x.view_as(x)

            @staticmethod
            def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
                spend(backward)
                return gradient

        self.delay, self.times = Delay.apply, (forward, backward)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.delay(x)


def step_of(model: nn.Module, loss_of: Callable[[], torch.Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return step


def real_model(name: str) -> tuple[nn.Module, Callable[[Any], torch.Tensor]]:
    """A model on the GPU, and a function from it, or from its compiled form, to a loss."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        if name in ("ResNet-50", "ViT"):
            from torchvision import models

            x, y = torch.randn(64, 3, 224, 224), torch.randint(1000, (64,))
            model = models.resnet50() if name == "ResNet-50" else models.vit_b_32()
            return model, lambda m: nn.functional.cross_entropy(m(x), y)
        import transformers

        ids = torch.randint(30_000, (8, 512))
        if name == "GPT-2":
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
        else:
            sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}
            config = transformers.LlamaConfig(**sizes, num_attention_heads=16, use_cache=False)
            model = transformers.LlamaForCausalLM(config).bfloat16()
        return model, lambda m: m(ids, labels=ids).loss


def transformer(device: str, width: int) -> tuple[nn.Module, torch.Tensor]:
    blocks = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(12)
    )
    return nn.Sequential(*blocks).to(device), torch.randn(width // 64, 128, width, device=device)
