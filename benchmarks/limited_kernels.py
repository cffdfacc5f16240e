"""Kernels whose limit is known by construction, and library kernels with nothing to mend."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import cupy
import torch
import triton
import triton.language as tl
from torch.nn import functional

VALUES = 1 << 26  # float32 ones, which is several times what L2 holds


@dataclass(frozen=True)
class Limited:
    name: str
    call: Callable[[], object]
    limit: str | None = None  # None for a healthy kernel
    counts: dict[str, float] = field(default_factory=dict)


def in_cuda_c() -> Iterator[Limited]:
    module = cupy.RawModule(code=Path(__file__).with_suffix(".cu").read_text())
    cores = cupy.cuda.Device().attributes["MultiProcessorCount"]
    source, target = cupy.ones(VALUES, "f4"), cupy.empty(VALUES, "f4")

    def launch(name, blocks, threads, count, arrays=(source, target), shared=0):
        kernel = module.get_function(name)
        kernel.max_dynamic_shared_size_bytes = max(shared, kernel.max_dynamic_shared_size_bytes)
        return partial(
            kernel, (blocks,), (threads,), (*arrays, cupy.int32(count)), shared_mem=shared
        )

    many, moved = 32 * cores, {"nbytes": 8 * VALUES}
    yield Limited("copy", launch("copy", VALUES // 1024, 256, 0), "dram-bandwidth", moved)
    small = cupy.ones(1 << 21, "f4"), cupy.empty(1, "f4")
    reread = launch("reread", 2048, 256, 64, small)
    yield Limited("rereading 8 MB", reread, "l2-bandwidth", {"nbytes": 64 * small[0].nbytes})
    flops = {"flops": 8 * 2000 * 256 * many}
    yield Limited("float32 FMA", launch("singles", many, 256, 2000), "fp32-pipe", flops)
    doubles = launch("doubles", many, 256, 2000, (source.view("f8"), target.view("f8")))
    yield Limited("float64 FMA", doubles, "fp64-pipe", flops)
    yield Limited("ten blocks", launch("singles", 10, 256, 20_000), "few-blocks")
    late = launch("singles", cores + 4, 1024, 5000, shared=120_000)
    yield Limited("four blocks too many", late, "partial-wave")
    yield Limited("blocks of 8 threads", launch("singles", 4 * many, 8, 4000), "partial-warps")
    lonely = launch("singles", many, 32, 2000, shared=100_000)
    yield Limited("100 kB shared by one warp", lonely, "low-occupancy")
    yield Limited("an array for each thread", launch("tally", 2048, 256, 32), "local-memory")
    yield Limited("one value for each thread", launch("singles", cores, 256, 1), "too-short")
    # Only hardware counters show the limits of the rest.
    yield Limited(
        "stride of 33", launch("scattered", VALUES // 256, 256, VALUES), "uncoalesced", moved
    )
    yield Limited("one bank", launch("one_bank", 2048, 256, 256), "bank-conflicts")
    yield Limited("one lane of 32", launch("one_lane", many, 256, 2000), "divergence")
    yield Limited("one address", launch("one_address", 1024, 256, 0), "atomics")
    yield Limited("double literals", launch("literals", many, 256, 500), "accidental-float64")
    yield Limited("one long block", launch("one_block", many, 256, 50_000), "uneven-blocks")
    pinned = torch.ones(1 << 21).pin_memory()
    from_host = launch(
        "copy", len(pinned) // 1024, 256, 0, (cupy.uint64(pinned.data_ptr()), target)
    )
    yield Limited("reading pinned memory", from_host, "host-memory")


@triton.jit
def doubled(source, target, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 2 * tl.load(source + places))


@triton.jit
def row_sums(source, target, width, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        sums += tl.load(source + tl.program_id(0) * width + start + tl.arange(0, BLOCK))
    tl.store(target + tl.program_id(0), tl.sum(sums))


@triton.jit
def centred(source, target, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(source + places)
    tl.store(target + places, row - tl.sum(row) / WIDTH)


@triton.jit
def product(left, right, target, SIDE: tl.constexpr):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    inner, sums = tl.arange(0, 64), tl.zeros([128, 256], tl.float32)
    for start in range(0, SIDE, 64):
        across = tl.load(left + rows * SIDE + start + inner[None, :])
        sums = tl.dot(across, tl.load(right + (start + inner[:, None]) * SIDE + columns), sums)
    tl.store(target + rows * SIDE + columns, sums.to(tl.float16))


@triton.jit
def by_columns(source, target, SIDE: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places % SIDE * SIDE + places // SIDE))


def rand(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def in_triton() -> Iterator[Limited]:
    both, moved = (rand(VALUES), rand(VALUES)), {"nbytes": 8 * VALUES}
    scale = partial(doubled[VALUES // 1024,], *both, 1024)
    yield Limited("Triton scale", scale, "dram-bandwidth", moved)
    sums = partial(row_sums[4,], *both, 1 << 20, 1024)
    yield Limited("Triton sums of four rows", sums, "few-blocks", {"nbytes": 16 << 20})
    rows = partial(centred[VALUES // 16384,], *both, 16384)
    yield Limited("Triton norm, one warp", partial(rows, num_warps=1), "local-memory")
    yield Limited("Triton norm, 16 warps", partial(rows, num_warps=16), "dram-bandwidth", moved)
    halves = [rand(4096, 4096, dtype=torch.float16) for _ in range(3)]
    multiply = partial(product[32, 16], *halves, 4096, num_warps=8, num_stages=3)
    yield Limited("Triton matmul", multiply, "tensor-cores", {"flops": 2 * 4096**3})
    transpose = partial(by_columns[VALUES // 1024,], *both, 8192, 1024)
    yield Limited("Triton transpose, by columns", transpose, "uncoalesced", moved)


def in_pytorch() -> Iterator[Limited]:
    square, long_rows = rand(2048, 2048), rand(4, 1 << 20)
    yield Limited("float32 matmul", partial(torch.mm, square, square), "tensor-cores-unused")
    odd = rand(4095, 4095, dtype=torch.float16)
    yield Limited("matmul of odd sizes", partial(torch.mm, odd, odd), "uncoalesced")
    yield Limited("softmax of four rows", partial(long_rows.softmax, 1), "few-blocks")


def healthy() -> Iterator[Limited]:
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        square = rand(4096, 4096, dtype=dtype)
        yield Limited(f"matmul, {dtype}".replace("torch.", ""), partial(torch.mm, square, square))
    last = torch.channels_last
    images = rand(64, 256, 56, 56, dtype=torch.float16).to(memory_format=last)
    filters = rand(256, 256, 3, 3, dtype=torch.float16).to(memory_format=last)
    bias = rand(256, dtype=torch.float16)
    yield Limited("convolution with a bias", partial(torch.conv2d, images, filters, bias))
    heads = rand(8, 16, 2048, 128, dtype=torch.bfloat16)
    yield Limited("attention", partial(functional.scaled_dot_product_attention, *[heads] * 3))
    x, y = rand(16384, 4096), rand(16384, 4096)
    yield Limited("add", partial(torch.add, x, y))
    yield Limited("GELU", partial(functional.gelu, x))
    yield Limited("sine", partial(torch.sin, x))
    yield Limited("cast to bfloat16", partial(x.to, torch.bfloat16))
    yield Limited("sum", partial(torch.sum, x))
    yield Limited("softmax", partial(torch.softmax, x, 1))
    yield Limited("layer norm", partial(functional.layer_norm, x, (4096,)))
    yield Limited("matrix by vector", partial(torch.mv, x, y[0]))
    tokens = torch.randperm(16384, device="cuda")
    yield Limited("embedding", partial(functional.embedding, tokens, x))


def every() -> Iterator[Limited]:
    for suite in (in_cuda_c, in_triton, in_pytorch, healthy):
        yield from suite()
