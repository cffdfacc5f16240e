"""What a call returned, copied to the host and flattened, so that results can be compared."""

import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from numbers import Number
from typing import Any, NamedTuple

from truelap.backends import arrays
from truelap.introspect.objects import Attribute, is_data, is_record, parts

_DEEPEST = 20  # levels of containers; it ends the search in one that holds itself


class Output(NamedTuple):
    values: Any  # a NumPy array if `numeric`, and else something that `==` can compare
    dtype: str
    numeric: bool = True


Outputs = dict[str, Output]  # by place, such as "result['loss']"


def outputs_of(result: object, name: str = "result") -> Outputs:
    """The arrays, numbers and texts in a result. Parts that cannot be compared are left out."""
    return dict(_flatten(result, name, _DEEPEST))


def _flatten(value: Any, name: str, depth: int) -> Iterator[tuple[str, Output]]:
    if isinstance(value, Future):
        value = value.result()
    if arrays.framework_of(value) or _is_number(value) or _all_numbers(value):
        yield name, _array(value)
    elif isinstance(value, (str, bytes, bytearray, set, frozenset, range, Number)):
        yield name, Output(value.copy() if hasattr(value, "copy") else value, "object", False)
    elif hasattr(type(value), "__array__") and not is_data(value):  # such as a data frame
        yield name, _array(value.__array__())
    elif depth:
        # Other objects stay closed: their attributes need not be their content, or all of it.
        for key, part in parts(value, is_record):
            place = f"{name}.{key}" if isinstance(key, Attribute) else f"{name}[{key!r}]"
            yield from _flatten(part, place, depth - 1)


def _is_number(value: object) -> bool:
    scalar = getattr(sys.modules.get("numpy"), "generic", bool)
    return isinstance(value, (int, float, complex, scalar))


def _all_numbers(value: object) -> bool:
    """Whether a sequence counts as one array. A short tuple does not, as its scales may differ."""
    is_series = isinstance(value, (list, deque)) or (isinstance(value, tuple) and len(value) > 16)
    return is_series and len(set(map(type, value))) <= 1 and all(map(_is_number, value))  # type: ignore[call-overload]


def _array(value: Any) -> Output:
    values = arrays.to_numpy(value)
    if values.dtype.kind in "biufc":
        return Output(values, arrays.dtype_of(value if hasattr(value, "dtype") else values))
    return Output(values.tolist(), "object", False)
