"""Dataclasses from parsed JSON, checked against their type annotations."""

import dataclasses
import sys
from enum import EnumMeta
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from truelap.core.estimate import Signed
from truelap.core.units import Word
from truelap.results.migration import derived

DEEPEST = 32  # levels of nesting: more than any result has, and far below Python's recursion limit
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep, which no result is"
_LARGEST_COUNT = 1 << 64  # no real count is larger, so a larger one means a damaged file
_field_types = cache(get_type_hints)
_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    str: "text",
    int: "a whole number",
    bool: "true or false",
}


def decode(wanted: Any, value: Any, where: str, depth: int = 0) -> Any:
    """`value` as type `wanted`. Ignores unknown fields; raises ValueError for an invalid one."""
    if depth > DEEPEST:
        raise ValueError(TOO_DEEP)
    if wanted is Any:
        return _untyped(value, where, depth)
    if wanted in (float, Signed):
        return _number(value, where, signed=wanted is Signed)
    if wanted is int and abs(_require(int, value, where)) > _LARGEST_COUNT:
        raise ValueError(f"{where} is too large for a count")
    origin, parameters = _origin_and_parameters(wanted)
    if origin in (UnionType, Union):  # `X | None`, or several Words and None
        if value is None:
            return None
        options = (decode(option, value, where, depth) for option in parameters[:-1])
        return max(options, key=lambda decoded: isinstance(decoded, Word))
    if isinstance(wanted, EnumMeta):  # a word from a later release stays plain text
        text = _require(str, value, where)
        return next((word for word in list[Word](wanted) if word == text), text)
    if origin is tuple:
        if _are_valid_numbers(parameters[0], _require(list, value, where)):
            return tuple(value)
        items = enumerate(value)
        return tuple(decode(parameters[0], item, f"{where}[{i}]", depth + 1) for i, item in items)
    if origin is dict:
        pairs = _require(dict, value, where).items()
        return {k: decode(parameters[1], item, f"{where}.{k}", depth + 1) for k, item in pairs}
    if dataclasses.is_dataclass(wanted):
        return _record(wanted, _require(dict, value, where), where, depth + 1)
    return _require(wanted, value, where)


@cache
def _origin_and_parameters(wanted: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(wanted), get_args(wanted)


def _record(wanted: Any, given: dict[str, Any], where: str, depth: int) -> Any:
    values, types = {}, _field_types(wanted)
    for field in dataclasses.fields(wanted):
        place = f"{where}.{field.name}"
        if field.name in given:
            values[field.name] = decode(types[field.name], given[field.name], place, depth)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{place} is missing")
    if len(values) < len(dataclasses.fields(wanted)):
        for name, value in derived(wanted.__name__, values).items():
            values.setdefault(name, decode(types[name], value, f"{where}.{name}", depth))
    return wanted(**values)


def _untyped(value: Any, where: str, depth: int) -> Any:
    if type(value) is float:
        return _number(value, where, signed=True)
    for item in value.values() if type(value) is dict else value if type(value) is list else ():
        decode(Any, item, where, depth + 1)
    return value


def _are_valid_numbers(wanted: Any, values: list[Any]) -> bool:
    """A fast check of a whole list of numbers, since most of a file is samples."""
    largest = {float: sys.float_info.max, int: _LARGEST_COUNT}.get(wanted)
    right_type = largest is not None and set(map(type, values)) == {wanted}
    return right_type and min(values) >= 0 and max(values) <= largest


def _number(value: Any, where: str, signed: bool) -> float:
    largest = sys.float_info.max
    lowest = -largest if signed else 0
    if type(value) not in (int, float) or not lowest <= value <= largest:
        raise ValueError(f"{where} should be a finite number{'' if signed else ', zero or more'}")
    number: float = value if abs(value) <= _LARGEST_COUNT else float(value)
    return number


def _require(wanted: type, value: Any, where: str) -> Any:
    if type(value) is not wanted:
        raise ValueError(f"{where} should be {_TYPE_NAMES[wanted]}")
    return value
