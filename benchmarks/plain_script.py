"""Scripts as people write them: float32, default AdamW, and the loss read in every step.

The arguments are a model's name and the number of steps. On a CPU the models are small.
"""

import sys

import torch
from torch import nn

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def images(count: int, side: int):
    return torch.randn(count, 3, side, side), torch.randint(1000, (count,))


def build(name: str, dropout: float = 0.1, layers: int = 8):
    """A model, and a function that makes a batch for it on the host."""
    if name == "mlp":
        blocks = [(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(layers)]
        model = nn.Sequential(*(layer for block in blocks for layer in block))
        return model, lambda: (torch.randn(128, 256), torch.randint(256, (128,)))
    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        small = {} if ON_GPU else {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 2000}
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        config, shape = GPT2Config(use_cache=False, **rates, **small), (8, 512 if ON_GPU else 32)
        return GPT2LMHeadModel(config), lambda: (torch.randint(config.vocab_size, shape),) * 2
    from torchvision import models

    if name == "resnet50":
        model = models.resnet50() if ON_GPU else models.resnet18()
    else:  # ViT-S
        sizes = (224, 16, 12, 6, 384, 1536) if ON_GPU else (32, 8, 2, 4, 128, 512)
        model = models.VisionTransformer(*sizes)
        nn.init.normal_(model.heads.head.weight, std=0.02)  # zeros would hide all other gradients
    return model, lambda: images(64, 224) if ON_GPU else images(8, 32)


def loss_of(name: str, model, x, y):
    return model(x, labels=y).loss if name == "gpt2" else nn.functional.cross_entropy(model(x), y)


def train(name: str, steps: int) -> None:
    model, make_batch = build(name)
    batches = [make_batch() for _ in range(4)]
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-4)
    for step in range(steps):
        x, y = (tensor.to(DEVICE) for tensor in batches[step % 4])
        optimizer.zero_grad()
        loss = loss_of(name, model, x, y)
        loss.backward()
        optimizer.step()
        last = loss.item()
    print("last loss", last)


def generate(tokens: int) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = (2048, 16) if ON_GPU else (128, 2)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    with torch.device(DEVICE):
        model = LlamaForCausalLM(
            LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
        )
    model = model.to(torch.bfloat16 if ON_GPU else torch.float32).eval()
    for answer in range(max(6, tokens // 64)):
        length = (512, 100, 384, 200, 640, 300)[answer % 6] + answer // 6 * 70
        ids = torch.randint(5, 400, (1, length)).to(DEVICE)
        model.generate(ids, max_new_tokens=64, min_new_tokens=64, pad_token_id=0)


if __name__ == "__main__":
    torch.manual_seed(0)
    generate(int(sys.argv[2])) if sys.argv[1] == "generation" else train(
        sys.argv[1], int(sys.argv[2])
    )
