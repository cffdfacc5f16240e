"""What a call returned, copied and flattened, so that results can be compared."""

import copy
import sys
from array import array
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any, NamedTuple

from truelap.backends import array_values, arrays, pytorch
from truelap.core.errors import first_line
from truelap.introspect.objects import (
    attributes,
    is_data,
    is_from_a_library,
    is_record,
    parts,
    place_of,
)

_DEEPEST = 20  # levels of containers; it ends the search in one that holds itself

VALUE = "object"  # the dtype of an output that `==` compares
UNKNOWN = "unknown"  # and of one that cannot be compared; its `values` say what it is
# The owners of a table's labels, and of where a named tuple has a field, which a plain one lacks.
LABELS, FIELD = "labels", "field"


class Output(NamedTuple):
    values: Any  # if `numeric`, a NumPy array, or a PyTorch or CuPy array on a GPU
    dtype: str
    owner: str = ""
    """The class of the object that this is an attribute or label of, which may be no content."""

    @property
    def numeric(self) -> bool:
        return self.dtype not in (VALUE, UNKNOWN)


Outputs = dict[str, Output]  # by place, such as "result['loss']"
_Found = Iterator[tuple[str, Output]]


def outputs_of(result: object, name: str = "result") -> Outputs:
    """The arrays, numbers and texts in a result, and a mark for each part that is none of these."""
    return dict(_flatten(result, name, ()))


def output_of(value: Any) -> Output:
    """A copy of an array, a number or a list of numbers."""
    held = value if arrays.framework_of(value) else arrays.to_numpy(value)
    try:
        values = array_values.snapshot(held)
    except (RuntimeError, TypeError) as error:  # as for nested and distributed tensors
        return Output(f"an array that cannot be read ({first_line(error)})", UNKNOWN)
    if array_values.kind_of(values) in "biufc":
        return Output(values, arrays.dtype_of(held))
    return Output(values.tolist(), VALUE)


def _flatten(value: Any, name: str, holders: tuple[int, ...]) -> _Found:
    if isinstance(value, Future):
        value = value.result()
    if value is None or id(value) in holders or pytorch.is_collective(value):
        return
    within, kind = (*holders, id(value)), type(value).__name__
    if (
        arrays.framework_of(value)
        or arrays.is_key(value)
        or _is_number(value)
        or all_numbers(value)
    ):
        yield name, output_of(value)
        if hasattr(value, "mask") and arrays.framework_of(value) == "numpy":
            yield f"{name}.mask", output_of(value.mask)._replace(owner=kind)
    elif len(holders) >= _DEEPEST:
        yield name, Output("nested too deeply", UNKNOWN)
    elif isinstance(value, (bytearray, set, array)) or _is_constant(value):
        yield name, Output(copy.copy(value), VALUE)
    elif is_data(value):
        for index, field in enumerate(
            getattr(value, "_fields", ()) if isinstance(value, tuple) else ()
        ):
            yield f"the place of {name}.{field}", Output(index, VALUE, FIELD)
        for key, part in parts(value, is_record):
            yield from _flatten(part, place_of(name, value, key), within)
    elif type(value).__module__.startswith("scipy.sparse"):
        yield from _flatten(_sparse_parts(value), name, within)
    elif hasattr(type(value), "__array__"):
        yield from _table(value, name)
    elif _is_all_attributes(value):
        yield f"type({name})", Output(kind, VALUE, kind)
        for key, part in attributes(value):
            for place, output in _flatten(part, f"{name}.{key}", within):
                yield place, output._replace(owner=f"{kind} {output.owner}".strip())
    else:
        what = "a lazy iterator" if isinstance(value, Iterator) else f"of type {kind}"
        yield name, Output(what, UNKNOWN)


def _table(table: Any, name: str) -> _Found:
    """The values of a data frame or the like, and its labels."""
    kind, values = type(table).__name__, table.__array__()
    if values.dtype.kind == "O" and hasattr(table, "iloc") and values.ndim == 2:
        for i in range(values.shape[1]):  # each column has its own type
            yield f"{name}.iloc[:, {i}]", _column(table.iloc[:, i].__array__())
    else:
        yield name, _column(values)
    for axis in ("index", "columns"):
        if (labels := getattr(table, axis, None)) is not None and not callable(labels):
            listed = labels.__array__() if hasattr(labels, "__array__") else labels
            yield f"{name}.{axis}", _column(listed)._replace(owner=LABELS)
    if hasattr(table, "coords"):
        yield f"{name}.coords", Output(f"the labels of a {kind}", UNKNOWN)


def _sparse_parts(matrix: Any) -> SimpleNamespace:
    """A SciPy sparse matrix in the one form that all its formats share."""
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    return SimpleNamespace(**{k: getattr(rows, k) for k in ("shape", "indptr", "indices", "data")})


def _column(values: Any) -> Output:
    output = output_of(values)
    if output.numeric or not isinstance(output.values, list):
        return output
    # A missing value is unequal to itself.
    return Output([None if repr(v) in ("nan", "<NA>", "NaT") else v for v in output.values], VALUE)


def _is_number(value: object) -> bool:
    scalar = getattr(sys.modules.get("numpy"), "generic", bool)
    return isinstance(value, (int, float, complex, scalar))


def all_numbers(value: object) -> bool:
    """Whether a sequence counts as one array. A short tuple does not, as its scales may differ."""
    is_series = isinstance(value, (list, deque)) or (isinstance(value, tuple) and len(value) > 16)
    return is_series and len(set(map(type, value))) <= 1 and all(map(_is_number, value))  # type: ignore[call-overload]


def _is_constant(value: object) -> bool:
    """Whether a value cannot change and `==` compares all of it, as with a text, date or dtype."""
    kind: Any = type(value)
    if isinstance(value, (str, bytes, frozenset, Number, Enum, type)) or kind.__name__ == "dtype":
        return True
    by_content = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    return by_content and is_from_a_library(kind) and not (is_data(value) or callable(value))


def _is_all_attributes(value: object) -> bool:
    """Whether an object keeps all its state in attributes, as one of a plain Python class does."""
    for kind in type(value).__mro__:
        in_c = isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
        if (in_c or is_from_a_library(kind)) and kind.__name__ not in ("object", "ABC", "Generic"):
            return False
    return not isinstance(value, Iterator) and any(True for _ in attributes(value))
