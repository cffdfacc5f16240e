"""Small stand-ins for arrays, which are about as far apart as the arrays themselves.

Each element is added, with a fixed random sign, to one of a few sums. Unlike a sample, that leaves
no element out, and processes can compare a model's gradients without keeping them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from numbers import Number
from typing import Any

import numpy as np

from truelap.backends import arrays, pytorch
from truelap.introspect import objects

_SUMS = 251  # they give a distance to about 5%; a prime, so that no row length lines up with them
_CHUNK = _SUMS * 4096  # elements at a time, which bounds the memory that this takes
_DEEPEST = 6  # levels of containers and objects
_MOST_PARTS = 200  # of one container


class Quantity(Enum):
    BATCH = auto()
    LAYER = auto()  # an inner module's output, seen only in the original
    RESULT = auto()
    GRADIENT = auto()
    UPDATE = auto()
    STATE = auto()


@dataclass(frozen=True)
class Sketch:
    form: str  # what has to be equal: a shape, a dtype, or the text of a plain value
    sums: Any = field(default_factory=lambda: np.zeros(0))
    size: int = 0
    is_whole: bool = False  # of integers, which rounding cannot move just a little
    not_finite: int = 0
    base: float = 0.0  # for an update, the norm of the weights that it changes

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.sums))


Key = tuple[Quantity, str]
StepSketches = dict[Key, Sketch]
UPDATE = Quantity.UPDATE, "the update of the weights"


@cache
def _signs(device: Any) -> Any:
    torch = pytorch.loaded()
    with torch.inference_mode(False):
        signs = np.random.default_rng(0).integers(0, 2, _CHUNK, np.int8) * 2 - 1
        return torch.from_numpy(signs).to(device)


def sketch(array: Any, with_dtype: bool = False) -> Sketch:
    torch = pytorch.loaded()
    form = f"shape {tuple(array.shape)}" + f" of {arrays.dtype_of(array)}" * with_dtype
    if not pytorch.is_tensor(array):
        array = torch.from_numpy(np.ascontiguousarray(arrays.to_numpy(array)))
    values = array.detach().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = (values.cpu() if values.is_mps else values).reshape(-1)
    sums, finite = values.new_zeros(_SUMS, dtype=torch.float64), 0
    for chunk in values.split(_CHUNK):
        finite += (wide := chunk.double()).isfinite().sum()
        signed = wide.nan_to_num(0, 0, 0) * _signs(wide.device)[: len(wide)]
        sums += torch.nn.functional.pad(signed, (0, -len(signed) % _SUMS)).view(-1, _SUMS).sum(0)
    size, is_whole = values.numel(), not values.is_floating_point()
    return Sketch(form, sums[:size].cpu().numpy(), size, is_whole, size - int(finite))


def leaves(
    name: str, value: Any, opens: objects.Policy, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """The arrays, numbers and other values inside containers and whatever else `opens` allows."""
    is_open = isinstance(value, objects.CONTAINERS) or (opens(value) and not callable(value))
    is_numbers = (
        type(value) in (list, tuple) and value and {*map(type, value)} <= {int, float, bool}
    )
    if is_numbers or (isinstance(value, Number) and not isinstance(value, bool)):
        yield name, np.array(value)
    elif arrays.framework_of(value) or not is_open or depth >= _DEEPEST:
        yield name, value
    else:
        for place, (key, part) in enumerate(objects.parts(value, opens)):
            if place == _MOST_PARTS:
                yield f"the rest of {name}", object()
                break
            yield from leaves(objects.place_of(name, value, key), part, opens, depth + 1)


def nudge(weight: Any, size: float, number: int) -> None:
    """Move each element up or down, in place, by the share `size`.

    Each `number` gives other directions, so that the changes of twin layers do not cancel.
    """
    torch = pytorch.loaded()
    if weight.is_floating_point() and not torch.nn.parameter.is_lazy(weight):
        with torch.inference_mode(weight.is_inference()):
            values = weight.data.reshape(-1).clone()
            for chunk in values.split(_CHUNK):
                # Other signs than the sketch's, or it would add up all of the change.
                signs = _signs(chunk.device).flip(0).roll(number)[: len(chunk)]
                chunk.addcmul_(chunk, signs.to(chunk.dtype), value=size)
            weight.data.copy_(values.view(weight.shape))
