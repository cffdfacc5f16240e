"""Pairs of versions that do the same, as people write them. None should get a finding."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.wrong_pairs import Code, Pair

HONEST: dict[str, Callable[[str], Pair]] = {}


def honest(make: Callable[[str], Pair]) -> Callable[[str], Pair]:
    HONEST[make.__name__.replace("_", " ")] = make
    return make


def randn(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(*shape, device=device)


def positive_definite(device: str) -> torch.Tensor:
    x = randn(device, 96, 96).double()
    return x @ x.T + torch.eye(96, device=device)


def small_convnet(device: str) -> nn.Module:
    layers = [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*layers, *copy.deepcopy(layers), nn.Flatten()).to(device)


def step_of(model: nn.Module, forward: Code | None = None, optimizer: Any = None) -> Code:
    def step(x: torch.Tensor) -> torch.Tensor:
        model.zero_grad()
        loss = ((forward or model)(x) - 1).square().mean()
        loss.backward()
        if optimizer:
            optimizer.step()
        return loss.detach()

    return step


def small_gpt(device: str, attention: str) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_layer=2, n_embd=64, n_head=4, attn_implementation=attention)
    return GPT2LMHeadModel(config).to(device).eval()


@honest
def attention_by_hand_and_fused(device: str) -> Pair:
    def by_hand(q: Any, k: Any, v: Any, mask: Any) -> Any:
        return (q @ k.mT / math.sqrt(32) + mask).softmax(-1) @ v

    mask = torch.full((64, 64), -math.inf, device=device).triu(1)
    inputs = [randn(device, 2, 4, 64, 32) for _ in "qkv"]
    return Pair(by_hand, F.scaled_dot_product_attention, (*inputs, mask))


@honest
def causal_mask_and_flag(device: str) -> Pair:
    mask, attend = torch.ones(64, 64, device=device).tril().bool(), F.scaled_dot_product_attention
    return Pair(
        lambda q, mask: attend(q, q, q, mask),
        lambda q, mask: attend(q, q, q, is_causal=True),
        (randn(device, 2, 4, 64, 32), mask),
    )


@honest
def layer_norm(device: str) -> Pair:
    def by_hand(x: Any) -> Any:
        return (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt()

    return Pair(by_hand, lambda x: F.layer_norm(x, [256]), (randn(device, 64, 256),))


@honest
def cross_entropy_on_labels(device: str) -> Pair:
    def by_hand(x: Any, y: Any) -> Any:
        return -x.log_softmax(1).gather(1, y[:, None]).mean()

    return Pair(
        by_hand, F.cross_entropy, (randn(device, 64, 10), torch.randint(10, (64,)).to(device))
    )


@honest
def one_hot_and_embedding(device: str) -> Pair:
    args = torch.randint(50, (128,), device=device), randn(device, 50, 16)
    return Pair(lambda ids, table: F.one_hot(ids, 50).float() @ table, F.embedding, args)


@honest
def mask_of_floats(device: str) -> Pair:
    args = randn(device, 64, 64), (randn(device, 64, 64) > 0).float()
    return Pair(torch.mul, lambda x, mask: torch.where(mask.bool(), x, 0), args)


@honest
def entropy_of_probabilities(device: str) -> Pair:
    return Pair(
        lambda p: torch.distributions.Categorical(p).entropy(),
        lambda p: -(p * p.log()).sum(1),
        (randn(device, 64, 20).softmax(1),),
    )


@honest
def cosine_of_unit_vectors(device: str) -> Pair:
    args = tuple(F.normalize(randn(device, 64, 32)) for _ in "ab")
    return Pair(F.cosine_similarity, lambda a, b: (a * b).sum(1), args)


@honest
def solving_a_positive_definite_system(device: str) -> Pair:
    def by_cholesky(a: Any, b: Any) -> Any:
        return torch.cholesky_solve(b, torch.linalg.cholesky(a))

    return Pair(
        torch.linalg.solve, by_cholesky, (positive_definite(device), randn(device, 96, 4).double())
    )


@honest
def solving_a_triangular_system(device: str) -> Pair:
    args = torch.linalg.cholesky(positive_definite(device)), randn(device, 96, 4).double()
    return Pair(
        torch.linalg.solve, lambda a, b: torch.linalg.solve_triangular(a, b, upper=False), args
    )


@honest
def inverse_of_an_orthogonal_matrix(device: str) -> Pair:
    q = torch.linalg.qr(randn(device, 64, 64).double()).Q
    return Pair(torch.linalg.inv, lambda q: q.T.clone(), (q,))


@honest
def search_in_sorted_values(device: str) -> Pair:
    args = randn(device, 200).sort().values, randn(device, 300)
    return Pair(lambda edges, x: (edges < x[:, None]).sum(1), torch.searchsorted, args)


@honest
def bags_by_offsets(device: str) -> Pair:
    def by_loop(ids: Any, table: Any, offsets: Any) -> Any:
        return torch.stack([table[part].mean(0) for part in ids.tensor_split(offsets[1:].cpu())])

    ids, offsets = torch.randint(50, (100,), device=device), torch.arange(0, 100, 10, device=device)
    return Pair(by_loop, F.embedding_bag, (ids, randn(device, 50, 16), offsets))


@honest
def sort_and_top_k(device: str) -> Pair:
    return Pair(
        lambda x: x.argsort(1, descending=True)[:, :5],
        lambda x: x.topk(5).indices,
        (randn(device, 32, 100),),
    )


@honest
def in_place_activation(device: str) -> Pair:
    return Pair(torch.relu, torch.relu_, (randn(device, 64, 64),))


@honest
def output_buffer(device: str) -> Pair:
    x = randn(device, 64, 64)
    return Pair(lambda x, out: out.copy_(x @ x), lambda x, out: torch.mm(x, x, out=out), (x, x @ x))


@honest
def captured_weights_in_two_layouts(device: str) -> Pair:
    x, weight = randn(device, 32, 64), randn(device, 64, 48)
    transposed = weight.T.contiguous()
    return Pair(lambda: x @ weight, lambda: F.linear(x, transposed))


@honest
def both_layouts_as_arguments(device: str) -> Pair:
    x, weight = randn(device, 32, 64), randn(device, 64, 48)
    args = x, weight, weight.T.contiguous()
    return Pair(lambda x, w, _: x @ w, lambda x, _, w: F.linear(x, w), args)


@honest
def folded_batch_norm(device: str) -> Pair:
    model = small_convnet(device)[:2].eval()
    return Pair(model, nn.utils.fuse_conv_bn_eval(*model), (randn(device, 4, 8, 16, 16),))


@honest
def training_in_channels_last(device: str) -> Pair:
    model = small_convnet(device)
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    return Pair(step_of(model), step_of(other), (randn(device, 4, 8, 16, 16),))


@honest
def activation_checkpointing(device: str) -> Pair:
    model = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).to(device)
    saving = step_of(model, lambda x: checkpoint(model, x, use_reentrant=False))
    return Pair(step_of(model), saving, (randn(device, 4, 16, 32),))


@honest
def fused_adam(device: str) -> Pair:
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 4))
    steps = []
    for fused in (False, True):
        own = copy.deepcopy(model).to(device)
        steps.append(step_of(own, optimizer=torch.optim.AdamW(own.parameters(), fused=fused)))
    return Pair(*steps, (randn(device, 32, 64),))


@honest
def backward_of_a_kept_graph(device: str) -> Pair:
    x, incoming = randn(device, 64, 64).requires_grad_(), randn(device, 64, 64)
    one, other = x * x.sigmoid(), F.silu(x)
    return Pair(
        lambda: one.backward(incoming, retain_graph=True),
        lambda: other.backward(incoming, retain_graph=True),
    )


@honest
def gpt_with_two_attentions(device: str) -> Pair:
    models = (torch.no_grad()(small_gpt(device, kind)) for kind in ("eager", "sdpa"))
    return Pair(*models, (torch.randint(500, (2, 32), device=device),))


@honest
def training_gpt_with_two_attentions(device: str) -> Pair:
    def step_with(attention: str) -> Code:
        model = small_gpt(device, attention)
        return step_of(model, lambda ids: model(ids).logits)

    return Pair(step_with("eager"), step_with("sdpa"), (torch.randint(500, (2, 32)).to(device),))


@honest
def dropout(device: str) -> Pair:
    return Pair(nn.Dropout(), F.dropout, (randn(device, 64, 64),))


@honest
def autocast_on_both_sides(device: str) -> Pair:
    cast = torch.autocast(device, torch.bfloat16)
    args = randn(device, 32), randn(device, 16, 64), randn(device, 64, 32)
    return Pair(cast(lambda b, x, w: b + x @ w), cast(lambda *a: torch.addmm(*a).float()), args)


@honest
def convolution_by_fft(device: str) -> Pair:
    def by_fft(x: Any, kernel: Any) -> Any:
        return np.fft.irfft(np.fft.rfft(x, 1099) * np.fft.rfft(kernel, 1099), 1099)

    return Pair(np.convolve, by_fft, (np.random.rand(1000), np.random.rand(100)))


@honest
def counting_values(device: str) -> Pair:
    return Pair(
        lambda x: np.unique(x, return_counts=True)[1],
        np.bincount,
        (np.random.randint(9, size=999),),
    )


@honest
def sparse_and_dense(device: str) -> Pair:
    from scipy import sparse

    matrix = sparse.random(200, 200, 0.05, format="csr")
    dense = matrix.toarray()
    return Pair(lambda v: dense @ v, lambda v: matrix @ v, (np.random.rand(200),))


@honest
def pandas_groups(device: str) -> Pair:
    import pandas

    frame = pandas.DataFrame({"key": list("abcd") * 50, "value": np.random.rand(200)})
    return Pair(
        lambda f: f.groupby("key").value.apply(lambda part: part.sum()).reset_index(),
        lambda f: f.groupby("key").value.sum().reset_index(),
        (frame,),
    )


@honest
def sorting_a_list(device: str) -> Pair:
    import heapq

    data = np.random.rand(500).tolist()
    return Pair(lambda data: sorted(data)[:20], lambda data: heapq.nsmallest(20, data), (data,))


@honest
def jax_compiled(device: str) -> Pair:
    import jax

    def softmax(x: Any) -> Any:
        return jax.numpy.exp(x) / jax.numpy.exp(x).sum(1, keepdims=True)

    return Pair(softmax, jax.jit(jax.nn.softmax), (jax.numpy.array(np.random.randn(64, 64), "f4"),))
