"""The arrays that a call can be seen to use, whichever framework they belong to."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

from truelap.backends import pytorch
from truelap.backends.arrays import framework_of
from truelap.introspect.source_lines import FRAMEWORKS

_DEEPEST, _MOST_ITEMS = 6, 1000


def arrays_in(value: object) -> list[Any]:
    """Also those that a function names from outside, and a PyTorch module's parameters."""
    found, seen, level = list[Any](), set[int](), [value]
    for _ in range(_DEEPEST):
        level = list({id(part): part for part in level if id(part) not in seen}.values())
        seen.update(map(id, level))
        found += filter(framework_of, level)
        level = [inner for part in level for inner in islice(_parts(part), _MOST_ITEMS)]
    return found


def bytes_of(arrays: list[Any]) -> int:
    total = 0
    for array in arrays:
        with suppress(RuntimeError, AttributeError):  # sparse and nested tensors have no one size
            total += int(array.nbytes)
    return total


def holds_state(value: object) -> bool:
    """An optimizer, or an object of a class that is neither Python's nor a framework's."""
    package = str(type(value).__module__).partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in FRAMEWORKS
    own = not (foreign or isinstance(value, type))
    return pytorch.is_optimizer(value) or (own and hasattr(value, "__dict__"))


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
    elif pytorch.is_module(value):
        yield from value.parameters()
    elif holds_state(value):
        yield from vars(value).values()
