"""`truelap demo`: `bench` on built-in workloads, on the best device here."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from truelap.backends import pytorch
from truelap.core.log import progress, stage
from truelap.features.timing.api import run
from truelap.features.timing.options import Options
from truelap.features.timing.result import Timing
from truelap.measure.workload import Workload

_Workloads = Iterator[tuple[str, Callable[[], object]]]
_LAYERS = 50  # small ones: enough launches to make a launch-bound model


def has_pytorch() -> bool:
    return bool(find_spec("torch"))


def demo() -> Iterator[Timing]:
    progress("loading")
    for name, fn in _torch_workloads() if has_pytorch() else _numpy_workloads():
        with stage(name):
            timing = run(Workload(fn), Options(name, explain=True))
        yield timing


def _torch_workloads() -> _Workloads:
    import torch
    from torch import nn

    device = torch.device(pytorch.usable_accelerator() or "cpu")
    rows, side = (1000, 32) if device.type == "cpu" else (10000, 224)

    a, b = torch.randn(rows, 500, device=device), torch.randn(500, 200, device=device)
    yield f"matmul, {rows}x500 by 500x200", lambda: a @ b

    convolution = nn.Conv2d(3, 256, 5).to(device).requires_grad_(False)
    image = torch.randn(1, 3, side, side, device=device)
    yield f"Conv2d(3, 256, 5) on 1x3x{side}x{side}", lambda: convolution(image)

    blocks = [(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(_LAYERS)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    model.to(device).requires_grad_(False)
    row = torch.randn(1, 64, device=device)
    yield f"{_LAYERS} small layers, batch 1", lambda: model(row)


def _numpy_workloads() -> _Workloads:
    import numpy as np

    normal: Any = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    a, b = normal((1000, 500)), normal((500, 200))
    yield "NumPy matmul, 1000x500 by 500x200", lambda: a @ b

    patches = np.lib.stride_tricks.sliding_window_view(normal((3, 64, 64)), (5, 5), axis=(1, 2))
    filters = normal((256, 3, 5, 5))
    name = "NumPy convolution, 256 5x5 filters on 3x64x64"
    yield name, lambda: np.tensordot(filters, patches, axes=((1, 2, 3), (0, 3, 4)))

    row, weights = normal(64), normal((_LAYERS, 64, 64))

    def model() -> object:
        x = row
        for weight in weights:
            x = np.tanh(weight @ x)
        return x

    yield f"NumPy, {_LAYERS} small layers", model
