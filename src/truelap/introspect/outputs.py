"""What a call returned, copied to the host and flattened, so that results can be compared."""

import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from numbers import Number
from typing import Any, NamedTuple

from truelap.backends import arrays
from truelap.introspect.objects import CONTAINERS, Attribute, is_record, is_record_or_users, parts

_DEEPEST = 20  # levels of containers; it ends the search in one that holds itself
_LEVELS_FOR_AN_OBJECT = 7  # levels; objects often refer to each other, so follow only three deep


class Output(NamedTuple):
    values: Any  # a NumPy array if `numeric`, and else something that `==` can compare
    dtype: str
    numeric: bool = True


Outputs = dict[str, Output]  # by place, such as "result['loss']"


def outputs_of(result: object, name: str = "result") -> Outputs:
    """The arrays, numbers and texts in a result. Parts that cannot be compared are left out."""
    return {place: output for place, output in _flatten(result, name, _DEEPEST) if output}


def _flatten(value: Any, name: str, depth: int) -> Iterator[tuple[str, Output | None]]:
    """Each output with its place. None stands for a part that cannot be compared."""
    if isinstance(value, Future):
        value = value.result()
    is_data = isinstance(value, CONTAINERS) or is_record(value)
    if arrays.framework_of(value) or _is_number(value) or _all_numbers(value):
        yield name, _array(value)
    elif isinstance(value, (str, bytes, bytearray, set, frozenset, range, Number)):
        yield name, Output(value.copy() if hasattr(value, "copy") else value, "object", False)
    elif not is_data and hasattr(type(value), "__array__"):  # such as a data frame
        yield name, _array(value.__array__())
    elif depth > 0 and (is_data or is_record_or_users(value)):
        found: list[tuple[str, Output | None]] = []
        for key, part in parts(value, is_record_or_users):
            place = f"{name}.{key}" if isinstance(key, Attribute) else f"{name}[{key!r}]"
            found += _flatten(part, place, depth - (1 if is_data else _LEVELS_FOR_AN_OBJECT))
        # Skip a whole object if one part cannot be compared: that part may be its real content.
        yield from found if is_data or all(output for _, output in found) else [(name, None)]
    elif value is not None:
        yield name, None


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
