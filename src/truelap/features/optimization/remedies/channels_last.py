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
from truelap.features.optimization.remedy import Remedy, Spelling, Survey, Target
from truelap.features.optimization.tensor_results import with_tensors
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches

_IMAGE = 4  # dimensions of a batch of images, and of a 2-D convolution's weight
_SAFETENSORS = "safetensors.torch"
_followed = WeakSet[Any]()  # optimizers


def _converted(call: Function, target: Target) -> Function:
    _convert(*target.modules)
    return lambda *args, **kwargs: with_tensors(_in_usual_layout, call(*args, **kwargs))


def _convert(*models: Any) -> None:
    torch = pytorch.loaded()
    kinds = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
    layers = [part for model in models for part in model.modules() if isinstance(part, kinds)]
    for layer in layers:
        rerouting.have_weights_checked_again(layer)
    weights = (weight for layer in layers for weight in layer.parameters())
    with torch.inference_mode(False):  # as when Lightning validates before it trains
        for weight in weights:
            if not torch.nn.parameter.is_lazy(weight) and weight.dim() == _IMAGE:
                weight.data = weight.data.to(memory_format=torch.channels_last)
                if weight.grad is not None:
                    weight.grad = torch.empty_like(weight).copy_(weight.grad)
        # A model does not know its optimizers. After gc.freeze(), only their steps show them.
        for each in (*gc.get_objects(), *_followed):
            if issubclass(type(each), torch.optim.Optimizer):
                _align_state(each)
                _follow(each)


def _align_state(optimizer: Any) -> None:
    for weight, state in vars(optimizer).get("state", {}).items():
        for name, value in state.items() if _is_image(weight) else ():
            if (
                _is_image(value)
                and value.shape == weight.shape
                and value.stride() != weight.stride()
            ):
                state[name] = value.new_empty_strided(weight.shape, weight.stride()).copy_(value)


def _follow(optimizer: Any, *_: object) -> None:
    """Keep an optimizer's state in step for good, as the weights keep their layout for good."""
    weights = (w for group in vars(optimizer).get("param_groups", ()) for w in group["params"])
    is_whole = hasattr(optimizer, "defaults") and "state" in vars(optimizer)  # not a wrapper
    if optimizer not in _followed and is_whole and any(map(_is_image, weights)):
        _followed.add(optimizer)
        _align_state(optimizer)
        optimizer.register_load_state_dict_post_hook(_align_state)
        optimizer.register_state_dict_post_hook(lambda _, it: with_tensors(_in_usual_layout, it))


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


def _converting_first(make: Function) -> Function:
    """DDP lays out its buckets as the weights are when it gets them."""

    def hook(wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        _convert(module)
        make(wrapper, module, *args, **kwargs)

    return hook


@contextmanager
def _keeping_layouts_in_step() -> Iterator[None]:
    hookpoints.never_compile(_follow, nor_its_callees=True)
    with Patches() as patches:
        patches.callback(rerouting.step_hooks(_follow, _follow))
        patches.wrap("torch.nn.parallel:DistributedDataParallel.__init__", _converting_first)
        for name in ("save", "save_file"):
            wrap = partial(patches.wrap, f"{_SAFETENSORS}:{name}", _saving)
            patches.callback(when_imported(_SAFETENSORS, wrap))
        yield


def _lines(spelling: Spelling) -> list[str]:
    """With an optimizer, plain lines would let a checkpoint bring its state in another layout."""
    models = () if spelling.survey.optimizers else spelling.models
    return [f"{model}.to(memory_format=torch.channels_last)" for model in models]


def _obstacles(survey: Survey) -> dict[str, bool]:
    return {"no module has 2-D convolutions": not survey.runs("conv2d", "conv_transpose2d")}


REMEDIES = [
    Remedy(
        "channels-last",
        _obstacles,
        _lines,
        lambda: _keeping_layouts_in_step,
        wrap=_converted,
        after_graphs=True,
        mends=("device-bound", "compute-bound"),
    )
]
