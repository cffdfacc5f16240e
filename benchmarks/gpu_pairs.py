"""Honest and wrong pairs that need a GPU: Triton and CuPy kernels, graphs, streams and TF32."""

import copy
from typing import Any

import cupy
import torch
import torch.nn.functional as F
import torchvision
import triton
import triton.language as tl

from benchmarks.honest_pairs import honest, randn, step_of
from benchmarks.wrong_pairs import Code, Pair, against_work, work, wrong


@triton.jit
def _softmax_rows(source, target, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(source + at, inside, -float("inf"))
    row = tl.exp(row - tl.max(row, 0))
    tl.store(target + at, row / tl.sum(row, 0), inside)


def triton_softmax(x: torch.Tensor, out: Any = None, skipped_rows: int = 0) -> torch.Tensor:
    out = torch.empty_like(x) if out is None else out
    _softmax_rows[(len(x) - skipped_rows,)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


@triton.jit
def _product(left, right, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(target + at, tl.dot(tl.load(left + at), tl.load(right + at)))


def triton_product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """A small matrix product, for which Triton takes TF32 unasked."""
    _product[(1,)](x, y, out := torch.empty_like(x), len(x))
    return out


def graphed(fn: Code, example: torch.Tensor, copies_input: bool) -> Code:
    static, graph, stream = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        fn(static)
    with torch.cuda.graph(graph, stream=stream):
        result = fn(static)

    def replay(x: torch.Tensor) -> Any:
        if copies_input:
            static.copy_(x)
        graph.replay()
        return result

    return replay


@honest
def triton_kernel(device: str) -> Pair:
    return Pair(lambda x: x.softmax(1), triton_softmax, (randn(device, 4096, 1000),))


@honest
def triton_kernel_in_half_precision(device: str) -> Pair:
    return Pair(
        lambda x: x.softmax(1),
        lambda x: triton_softmax(x.float()).half(),
        (randn(device, 512, 1000).half(),),
    )


@honest
def cupy_kernel(device: str) -> Pair:
    fused = cupy.ElementwiseKernel("T x, T y", "T z", "z = (x - y) * (x - y)", "squared_gap")
    args = tuple(cupy.random.rand(1 << 22, dtype="f4") for _ in "xy")
    return Pair(lambda x, y: (x - y) ** 2, fused, args)


@honest
def flash_attention(device: str) -> Pair:
    def step(attend: Code) -> Code:
        return lambda *qkv: (out := attend(*qkv), out.backward(incoming))[0]

    *qkv, incoming = (randn(device, 4, 8, 512, 64).bfloat16() for _ in range(4))
    by_hand = step(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v)
    return Pair(
        by_hand, step(F.scaled_dot_product_attention), tuple(t.requires_grad_() for t in qkv)
    )


@honest
def compiled_training_step(device: str) -> Pair:
    layers = torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.LayerNorm(512)
    model = torch.nn.Sequential(*layers).to(device)
    return Pair(step_of(model), step_of(model, torch.compile(model)), (randn(device, 128, 256),))


@honest
def resnet_as_a_cuda_graph(device: str) -> Pair:
    model, x = (
        torch.no_grad()(torchvision.models.resnet18().to(device).eval()),
        randn(device, 4, 3, 224, 224),
    )
    return Pair(model, graphed(model, x, copies_input=True), (x,))


@honest
def resnet_in_channels_last(device: str) -> Pair:
    model = torchvision.models.resnet50().to(device).eval().requires_grad_(False)
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    return Pair(model, other, (randn(device, 8, 3, 224, 224),))


@honest
def host_and_gpu(device: str) -> Pair:
    on_host = torch.randn(256, 256)
    on_gpu = on_host.to(device)
    return Pair(lambda: work(on_host), lambda: work(on_gpu))


@wrong
def graph_that_ignores_its_input(device: str) -> Pair:
    x = randn(device, 1024, 1024)
    return Pair(work, graphed(work, x, copies_input=False), (x,))


@wrong
def triton_kernel_that_skips_a_row(device: str) -> Pair:
    return Pair(
        lambda x: x.softmax(1),
        lambda x: triton_softmax(x, skipped_rows=1),
        (randn(device, 4096, 1000),),
    )


@wrong
def unannounced_tf32(device: str) -> Pair:
    def in_tf32(x: torch.Tensor) -> torch.Tensor:
        torch.set_float32_matmul_precision("high")
        try:
            return work(x)
        finally:
            torch.set_float32_matmul_precision("highest")

    return against_work(device, in_tf32)
