"""Convolution weights with the channels last in memory, as tensor cores and oneDNN prefer.

A fused optimizer needs its state in its parameter's layout, and safetensors saves only the usual
layout. So state follows its parameter, and what is saved gets the usual layout.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints, rerouting
from truelap.features.optimization.remedies.tensor_results import with_tensors
from truelap.features.optimization.remedy import Remedy, Spelling, Survey, Target
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches

_IMAGE = 4  # dimensions of a batch of images, and of a 2-D convolution's weight
_SAFETENSORS = "safetensors.torch"
_stepped = WeakSet[Any]()  # optimizers


def _converted(call: Function, target: Target) -> Function:
    _convert(*target.modules)
    return lambda *args, **kwargs: with_tensors(_in_usual_layout, call(*args, **kwargs))


def _convert(*models: Any) -> None:
    torch = pytorch.loaded()
    kinds = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
    layers = (part for model in models for part in model.modules())
    weights = (w for layer in layers if isinstance(layer, kinds) for w in layer.parameters())
    with torch.inference_mode(False):  # as when Lightning validates before it trains
        for weight in weights:
            if not torch.nn.parameter.is_lazy(weight) and weight.dim() == _IMAGE:
                weight.data = weight.data.to(memory_format=torch.channels_last)
                if weight.grad is not None:
                    weight.grad = torch.empty_like(weight).copy_(weight.grad)
        # A model does not know its optimizers. After gc.freeze(), only their steps show them.
        for each in (*gc.get_objects(), *_stepped):
            if issubclass(type(each), torch.optim.Optimizer):
                _align_state(each)


def _align_state(optimizer: Any) -> None:
    for weight, state in vars(optimizer).get("state", {}).items():
        for name, value in state.items() if _is_image(weight) else ():
            if (
                _is_image(value)
                and value.shape == weight.shape
                and value.stride() != weight.stride()
            ):
                state[name] = value.new_empty_strided(weight.shape, weight.stride()).copy_(value)


def _align_at_first_step(optimizer: Any, *_: object) -> None:
    if optimizer not in _stepped:
        _stepped.add(optimizer)
        _align_state(optimizer)


def _is_image(value: Any) -> bool:
    is_dense = pytorch.is_tensor(value) and value.layout is pytorch.loaded().strided
    return is_dense and not value.is_nested and value.dim() == _IMAGE


def _in_usual_layout(tensor: Any) -> Any:
    """The program may go on to `view` a result."""
    last = pytorch.loaded().channels_last
    is_last = _is_image(tensor) and tensor.is_contiguous(memory_format=last)
    return tensor.contiguous() if is_last else tensor


def _saving(save: Function) -> Function:
    def hook(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return save(with_tensors(_in_usual_layout, tensors), *args, **kwargs)

    return hook


def _giving_state(state_dict: Function) -> Function:
    return lambda optimizer: with_tensors(_in_usual_layout, state_dict(optimizer))


def _loading_state(load: Function) -> Function:
    def hook(optimizer: Any, state_dict: Any) -> None:
        load(optimizer, state_dict)
        _align_state(optimizer)

    return hook


def _converting_first(make: Function) -> Function:
    """DDP lays out its buckets as the weights are when it gets them."""

    def hook(wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        _convert(module)
        make(wrapper, module, *args, **kwargs)

    return hook


@contextmanager
def _keeping_layouts_in_step() -> Iterator[None]:
    hookpoints.never_compile(_align_at_first_step, nor_its_callees=True)
    with Patches() as patches:
        patches.callback(rerouting.step_hooks(_align_at_first_step, _align_at_first_step))
        patches.wrap("torch.optim:Optimizer.state_dict", _giving_state)
        patches.wrap("torch.optim:Optimizer.load_state_dict", _loading_state)
        patches.wrap("torch.nn.parallel:DistributedDataParallel.__init__", _converting_first)
        for name in ("save", "save_file"):
            wrap = partial(patches.wrap, f"{_SAFETENSORS}:{name}", _saving)
            patches.callback(when_imported(_SAFETENSORS, wrap))
        yield


def _lines(spelling: Spelling) -> list[str]:
    if not spelling.models or len(spelling.optimizers) < spelling.survey.optimizers:
        return []
    lines = [f"{model}.to(memory_format=torch.channels_last)" for model in spelling.models]
    for optimizer in spelling.optimizers:
        lines += [
            f"for p, state in {optimizer}.state.items():  # the same layout",
            "    state.update({k: torch.empty_like(p).copy_(v)",
            "        for k, v in state.items() if getattr(v, 'ndim', 0) == 4})",
        ]
    return lines


def _obstacles(survey: Survey) -> dict[str, bool]:
    return {"no module has 2-D convolutions": not survey.runs("conv2d", "conv_transpose2d")}


REMEDIES = [
    Remedy(
        "channels-last",
        _obstacles,
        _lines,
        lambda: _keeping_layouts_in_step,
        wrap=_converted,
        mends=("device-bound", "compute-bound"),
    )
]
