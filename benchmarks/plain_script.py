"""Scripts as people write them: float32, default AdamW, and the loss read in every step.

The arguments are a model's name and the number of steps or tokens. A third, "blind", applies the
usual remedies without any search. It prints its own mean step. On a CPU the models are small.
"""

import sys
import time

import torch
from torch import nn

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WARM_UP = 10  # steps that are not timed
TOKENS = 64  # in an answer; the first answer is not timed


def images(count: int, side: int):
    return torch.randn(count, 3, side, side), torch.randint(1000, (count,))


def build(name: str, dropout: float = 0.1):
    """A model, and a function that makes a batch for it on the host."""
    if name == "mlp":
        blocks = [(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(8)]
        model = nn.Sequential(*(layer for block in blocks for layer in block))
        return model, lambda: (torch.randn(128, 256), torch.randint(256, (128,)))
    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        small = {} if ON_GPU else {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 2000}
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        config, shape = GPT2Config(use_cache=False, **rates, **small), (8, 512 if ON_GPU else 32)
        return GPT2LMHeadModel(config), lambda: (torch.randint(config.vocab_size, shape),) * 2
    import timm

    if name == "resnet50":
        model = timm.create_model("resnet50" if ON_GPU else "resnet18")
    else:
        small = {} if ON_GPU else {"img_size": 32, "depth": 2}
        model = timm.create_model("vit_small_patch16_224", **small)
    return model, lambda: images(64, 224) if ON_GPU else images(8, 32)


def loss_of(name: str, model, x, y):
    return model(x, labels=y).loss if name == "gpt2" else nn.functional.cross_entropy(model(x), y)


def in_bfloat16(forward):
    """Its results are float32, as the script expects."""

    def mixed(*args, **kwargs):
        with torch.autocast(DEVICE, torch.bfloat16):
            result = forward(*args, **kwargs)
        if torch.is_tensor(result):
            return result.float()
        result.logits = result.logits.float()
        return result

    return mixed


def train(name: str, steps: int, blind: bool) -> float:
    model, make_batch = build(name)
    batches = [make_batch() for _ in range(4)]
    model.to(DEVICE)
    if blind:
        torch.set_float32_matmul_precision("high")
        model.to(memory_format=torch.channels_last)
        model.forward = torch.compile(in_bfloat16(model.forward), mode="reduce-overhead")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=blind or None)
    for step in range(steps):
        if step == WARM_UP:
            began = time.perf_counter()
        x, y = (tensor.to(DEVICE) for tensor in batches[step % 4])
        optimizer.zero_grad()
        loss = loss_of(name, model, x, y)
        loss.backward()
        optimizer.step()
        loss.item()
    return (time.perf_counter() - began) / (steps - WARM_UP)


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = (2048, 16) if ON_GPU else (128, 2)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(DEVICE):
        return LlamaForCausalLM(config).to(torch.bfloat16 if ON_GPU else torch.float32).eval()


def answer(model, length: int, **options) -> list[int]:
    ids = torch.randint(5, 400, (1, length)).to(DEVICE)
    options |= {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()


def generate(tokens: int, blind: bool) -> float:
    """No length comes twice, except under the blind remedies, which compile again for each."""
    model, answers = language_model(), -(-tokens // TOKENS)
    lengths = (512, 100, 384, 200, 640, 300, 20, 710, 780, 850)
    if blind:
        torch.backends.cuda.enable_cudnn_sdp(False)
    for number in range(answers):
        if number == 1:
            began = time.perf_counter()
        if blind:
            answer(model, lengths[0], cache_implementation="static")
        else:
            answer(model, lengths[number])
    return (time.perf_counter() - began) / (answers - 1) / TOKENS


if __name__ == "__main__":
    torch.manual_seed(0)
    name, options = sys.argv[1], (int(sys.argv[2]), sys.argv[3:] == ["blind"])
    print(generate(*options) if name == "generation" else train(name, *options))
