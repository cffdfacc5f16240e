"""Copies of a function and its arguments, with every array replaced."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from truelap.backends import arrays, torch

_DEEPEST_FUNCTION = 4


def with_arrays_replaced(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Goes into containers, PyTorch modules, and what functions name from outside."""
    return _Copier(convert).copy(value, _DEEPEST_FUNCTION)


class _Copier:
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        # An array that is given twice stays one array. The original is kept so that its id is.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._converted = 0

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # which a cycle then finds
            self._done[id(value)] = value, self._copy(value, depth)
        made = self._done[id(value)][1]
        self._converted += made is not value and bool(arrays.framework_of(value))
        return made

    def _copy(self, value: Any, depth: int) -> Any:
        inner = partial(self.copy, depth=depth)
        if arrays.framework_of(value):
            return self._convert(value)
        if torch.is_module(value):
            return torch.copy_module(value, inner)
        if isinstance(value, tuple):
            items = [inner(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, list):
            return [inner(item) for item in value]
        if isinstance(value, MutableMapping) and hasattr(value, "data") | isinstance(value, dict):
            mapping = copy.copy(value)
            for key, item in value.items():
                mapping[key] = inner(item)
            return mapping
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if is_record or isinstance(value, SimpleNamespace):
            record = copy.copy(value)
            for name in [f.name for f in dataclasses.fields(value)] if is_record else vars(value):
                object.__setattr__(record, name, inner(getattr(value, name)))
            return record
        if type(value) is partial:
            return partial(inner(value.func), *inner(value.args), **inner(value.keywords))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, inner(value.__self__))
        if inspect.isbuiltin(value) and arrays.framework_of(value.__self__):
            return getattr(inner(value.__self__), value.__name__)
        if isinstance(value, FunctionType) and depth:
            return self._function(value, depth - 1)
        return value

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        def if_it_has_arrays(value: Any) -> Any:
            """Other outside state, such as a list of calls, stays shared with the original."""
            before = self._converted
            made = self.copy(value, depth)
            if self._converted == before and not torch.is_module(value):
                return value
            changed.append(value)
            return made

        def cell(old: CellType) -> CellType:
            with suppress(ValueError):  # not filled yet
                if (new := if_it_has_arrays(old.cell_contents)) is not old.cell_contents:
                    return CellType(new)
            return old

        changed: list[object] = []
        outside = function.__globals__
        names = _names(function.__code__) & outside.keys()
        named = {name: if_it_has_arrays(outside[name]) for name in names}
        cells = tuple(map(cell, function.__closure__ or ()))
        defaults, keywords = map(if_it_has_arrays, (function.__defaults__, function.__kwdefaults__))
        if not changed:
            return function
        made = FunctionType(function.__code__, outside | named, None, defaults, cells)
        made.__kwdefaults__ = keywords
        return made


def _names(code: CodeType) -> set[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
