"""A function's backward pass, as a call of its own that can be checked like any other."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from truelap.backends import array_values, arrays, pytorch
from truelap.backends.pytorch import gradients
from truelap.features.correctness.new_values import noise_like
from truelap.introspect.copies import with_data_replaced
from truelap.introspect.objects import arrays_in, named_parts
from truelap.measure.workload import random_state_kept

_STEPS = 1e-7, 1e-5  # of finite differences, relative to an input's mean magnitude
_SLOPES_AGREE = 1e-2  # relative difference; a kink within a step costs less, and a fault more
_MOST_PROBED = 16  # inputs and parameters, each of which takes four calls

Named = dict[str, Any]


@dataclass(frozen=True)
class Gradients:
    """The result of a backward pass. PyTorch's gradients are not here, but in `.grad`."""

    by_input: dict[str, Any]
    were_computed: bool


def float_arguments(args: tuple[Any, ...]) -> dict[str, Any]:
    """The PyTorch and JAX arrays among the arguments that can have a gradient, by name."""
    found = (pair for i, arg in enumerate(args, 1) for pair in named_parts(f"argument {i}", arg))
    return {name: part for name, part in found if _is_differentiable(part)}


def with_backward(fn: Callable[..., object]) -> Callable[..., Gradients]:
    """A function that calls `fn`, and passes fixed, uneven gradients back from its result."""

    def call(*args: Any) -> Gradients:
        inputs = float_arguments(args)
        if of_jax := {k: v for k, v in inputs.items() if arrays.framework_of(v) == "jax"}:
            return _jax_gradients(fn, args, of_jax)
        with sys.modules["torch"].enable_grad():
            return Gradients({}, pass_back_from(fn(*args)))

    return call


def pass_back_from(result: object) -> bool:
    """Run a backward pass from PyTorch's tensors in a result. False if none needs gradients."""
    outputs = [a for a in _outputs(result) if pytorch.is_tensor(a) and a.requires_grad]
    if outputs:
        sys.modules["torch"].autograd.backward(outputs, _incoming(outputs))
    return bool(outputs)


def wrong_by_differences(fn: Callable[..., object], args: tuple[Any, ...], inputs: Named) -> str:
    """Which gradient from a hand-written PyTorch backward pass is not the function's slope.

    A function that is its own reference would otherwise vouch for itself. `inputs` are in float64.
    """
    torch = sys.modules["torch"]

    def loss() -> Any:
        with random_state_kept():
            outputs = [output for output in _outputs(fn(*args)) if output.requires_grad]
        return sum(
            (o * w.detach()).sum().real for o, w in zip(outputs, _incoming(outputs), strict=True)
        )

    def slope(tensor: Any, direction: Any, step: float) -> float:
        given, ends = tensor.detach().clone(), []
        for sign in (1, -1):
            array_values.overwrite(tensor, given + sign * step * direction)
            ends.append(loss().item())
        array_values.overwrite(tensor, given)
        return float(ends[0] - ends[1]) / (2 * step)

    if not gradients.has_custom_backward(total := loss()):
        return ""
    found = torch.autograd.grad(total, list(inputs.values()), allow_unused=True)
    for (name, tensor), gradient in islice(zip(inputs.items(), found, strict=True), _MOST_PROBED):
        direction = noise_like(tensor.detach(), 1) * (tensor.detach().abs().mean() or 1)
        if tensor.is_complex():
            direction = direction + 1j * direction.flatten().roll(1).view(tensor.shape)
        terms = (direction * (0 if gradient is None else gradient.detach().conj())).real
        fine, coarse = (slope(tensor, direction, step) for step in _STEPS)
        allowed = _SLOPES_AGREE * max(abs(fine), float(terms.norm()))
        # A slope of zero, or one that depends on the step, is that of rounding: a gradient that
        # passes straight through it is meant to differ.
        if fine and abs(fine - coarse) <= allowed / 10 < abs(fine - float(terms.sum())) / 10:
            return f"the gradient of {name} is not the function's slope by finite differences"
    return ""


def _jax_gradients(
    fn: Callable[..., object], args: tuple[Any, ...], inputs: dict[str, Any]
) -> Gradients:
    def forward(*traced: Any) -> list[Any]:
        by_id = dict(zip(map(id, inputs.values()), traced, strict=True))
        result = fn(*with_data_replaced(args, lambda array: by_id.get(id(array), array)))
        leaves = sys.modules["jax"].tree_util.tree_leaves(result)
        return [leaf for leaf in leaves if _is_inexact(str(getattr(leaf, "dtype", "")))]

    outputs, pull_back = sys.modules["jax"].vjp(forward, *inputs.values())
    found = pull_back(_incoming(outputs))
    return Gradients(dict(zip(inputs, found, strict=True)), bool(outputs))


def _outputs(result: object) -> list[Any]:
    return list(filter(_is_differentiable, arrays_in(result)))


def _incoming(outputs: list[Any]) -> list[Any]:
    """Ones would not do: they give softmax a gradient of zero, and hide swapped elements."""
    weights = (noise_like(array_values.readable(o), i) + 1 / 16 for i, o in enumerate(outputs))
    return [array_values.filled_like(o, w) for o, w in zip(outputs, weights, strict=True)]


def _is_differentiable(value: Any) -> bool:
    return arrays.framework_of(value) in ("torch", "jax") and _is_inexact(arrays.dtype_of(value))


def _is_inexact(dtype: str) -> bool:
    return ("float" in dtype or "complex" in dtype) and "float8" not in dtype
