"""The arrays that a call can be seen to use, whichever framework they belong to."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

from truelap.backends import torch
from truelap.backends.arrays import framework_of

_DEEPEST, _MOST_ITEMS = 5, 1000


def arrays_in(value: object, depth: int = _DEEPEST) -> list[Any]:
    """Also those that a function names from outside, and a PyTorch module's parameters."""
    if framework_of(value):
        return [value]
    parts = islice(_parts(value), _MOST_ITEMS if depth else 0)
    return list({id(a): a for part in parts for a in arrays_in(part, depth - 1)}.values())


def bytes_of(arrays: list[Any]) -> int:
    total = 0
    for array in arrays:
        with suppress(RuntimeError, AttributeError):  # sparse and nested tensors have no one size
            total += int(array.nbytes)
    return total


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, (list, tuple, Mapping)):
        yield from value.values() if isinstance(value, Mapping) else value
    elif dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        yield from getattr(value, "__dict__", {}).values()
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.isfunction(value):
        yield from value.__defaults__ or ()
        with suppress(ValueError):  # a cell that is not filled yet
            outside = inspect.getclosurevars(value)
            yield from (*outside.nonlocals.values(), *outside.globals.values())
    elif inspect.ismethod(value) or inspect.isbuiltin(value):
        yield value.__self__
    elif torch.is_module(value):
        yield from value.parameters()
