"""Dataclasses from parsed JSON, checked against their type annotations."""

import dataclasses
import sys
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from truelap.results.base import Signed

_field_types = cache(get_type_hints)
_WORDS = {
    dict: "an object",
    list: "a list",
    str: "text",
    int: "a whole number",
    bool: "true or false",
}


def decode(wanted: Any, value: Any, where: str) -> Any:
    """`value` as type `wanted`. Unknown fields are ignored; a wrong one raises ValueError."""
    origin, parameters = get_origin(wanted), get_args(wanted)
    if wanted is Any:
        return value
    if wanted is float:
        return _number(value, where)
    if wanted is Signed:
        _number(abs(value) if type(value) in (int, float) else value, where)
        return value
    if origin in (UnionType, Union):  # always `X | None`
        return None if value is None else decode(parameters[0], value, where)
    if origin is tuple:
        if parameters[0] is float and _are_plain_numbers(_require(list, value, where)):
            return tuple(value)
        items = enumerate(_require(list, value, where))
        return tuple(decode(parameters[0], item, f"{where}[{i}]") for i, item in items)
    if origin is dict:
        pairs = _require(dict, value, where).items()
        return {key: decode(parameters[1], item, f"{where}.{key}") for key, item in pairs}
    if dataclasses.is_dataclass(wanted):
        return _record(wanted, _require(dict, value, where), where)
    return _require(wanted, value, where)


def _record(wanted: Any, given: dict[str, Any], where: str) -> Any:
    values = {}
    for field in dataclasses.fields(wanted):
        place = f"{where}.{field.name}"
        if field.name in given:
            values[field.name] = decode(_field_types(wanted)[field.name], given[field.name], place)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{place} is missing")
    return wanted(**values)


def _are_plain_numbers(values: list[Any]) -> bool:
    """All at once, since most of a file is samples."""
    plain = set(map(type, values)) == {float}
    return plain and min(values) >= 0 and max(values) <= sys.float_info.max


def _number(value: Any, where: str) -> float:
    if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
        raise ValueError(f"{where} should be a finite number, zero or more")
    number: float = value
    return number


def _require(wanted: type, value: Any, where: str) -> Any:
    if type(value) is not wanted:
        raise ValueError(f"{where} should be {_WORDS[wanted]}")
    return value
