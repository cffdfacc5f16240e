"""What a call returned, copied to the host and laid flat, so that results can be compared."""

import dataclasses
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from numbers import Number
from types import SimpleNamespace
from typing import Any, NamedTuple

from truelap.backends import arrays

_DEEPEST = 20


class Output(NamedTuple):
    values: Any
    """A NumPy array if `numeric`, and else something that `==` can compare."""
    dtype: str
    numeric: bool = True


Outputs = dict[str, Output]
"""By place, such as "result['loss']". Objects that hold no known kind of value are left out."""


def outputs_of(result: object, name: str = "result") -> Outputs:
    return dict(_flatten(result, name, _DEEPEST))


def _flatten(value: Any, name: str, depth: int) -> Iterator[tuple[str, Output]]:
    if isinstance(value, Future):
        value = value.result()
    if arrays.framework_of(value) or _is_number(value) or _all_numbers(value):
        yield name, _array(value)
    elif isinstance(value, (str, bytes, bytearray, set, frozenset, range, Number)):
        yield name, Output(value.copy() if hasattr(value, "copy") else value, "object", False)
    elif depth:
        for suffix, part in _parts(value):
            yield from _flatten(part, name + suffix, depth - 1)


def _is_number(value: object) -> bool:
    scalar = getattr(sys.modules.get("numpy"), "generic", bool)
    return isinstance(value, (int, float, complex, scalar))


def _all_numbers(value: object) -> bool:
    """A list of one type of number is one output; a short tuple is several, each with its scale."""
    is_series = isinstance(value, (list, deque)) or (isinstance(value, tuple) and len(value) > 16)
    return is_series and len(set(map(type, value))) <= 1 and all(map(_is_number, value))  # type: ignore[call-overload]


def _array(value: Any) -> Output:
    values = arrays.to_numpy(value)
    if values.dtype.kind in "biufc":
        return Output(values, arrays.dtype_of(value if hasattr(value, "dtype") else values))
    return Output(values.tolist(), "object", False)


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, (list, tuple, deque)):
        yield from ((f"[{i}]", part) for i, part in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value))
    elif isinstance(value, SimpleNamespace):
        yield from ((f".{key}", part) for key, part in vars(value).items())
    elif hasattr(type(value), "__array__"):  # such as a data frame
        yield "", value.__array__()
