"""Copies of a function and its arguments, with every array replaced."""

import copy
import dataclasses
import inspect
from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.introspect.objects import holds_state

_DEEPEST = 4
_PLAIN = (int, float, bool, str, bytes, type(None))


def with_data_replaced(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Goes into containers and records."""
    return _Copier(convert).copy(value, 0)


def with_arrays_replaced(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Also goes into PyTorch modules, other objects, and what functions name from outside."""
    return _Copier(convert).copy(value, _DEEPEST)


class _Copier:
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        # By id: the original, kept so that its id is; its copy; and whether it holds arrays.
        self._done: dict[int, tuple[Any, Any, bool]] = {}
        self._arrays_met = 0

    def copy(self, value: Any, depth: int) -> Any:
        """What is met twice stays one thing."""
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value, False  # which a cycle then finds
            before, made = self._arrays_met, self._copy(value, depth)
            has_arrays = self._arrays_met > before or bool(arrays.framework_of(value))
            self._done[id(value)] = value, made, has_arrays
        _, made, has_arrays = self._done[id(value)]
        self._arrays_met += has_arrays
        return made

    def _copy(self, value: Any, depth: int) -> Any:
        inner = partial(self.copy, depth=depth)
        if arrays.framework_of(value):
            return self._convert(value)
        if isinstance(value, tuple):
            items = [inner(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if type(value) is list:
            return [inner(item) for item in value]
        if isinstance(value, (dict, UserDict)):
            mapping = copy.copy(value)
            for key, item in value.items():
                if pytorch.is_tensor(key):  # as in an optimizer's state
                    del mapping[key]
                mapping[inner(key) if pytorch.is_tensor(key) else key] = inner(item)
            return mapping
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _record(
                value, {f.name: inner(getattr(value, f.name)) for f in dataclasses.fields(value)}
            )
        if isinstance(value, SimpleNamespace):
            return _record(value, inner(vars(value)))
        return self._code(value, depth) if depth else value

    def _code(self, value: Any, depth: int) -> Any:
        inner = partial(self.copy, depth=depth)
        if pytorch.is_module(value):
            return pytorch.copy_module(value, inner)
        if type(value) is partial:
            return partial(inner(value.func), *inner(value.args), **inner(value.keywords))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, inner(value.__self__))
        if inspect.isbuiltin(value) and arrays.framework_of(value.__self__):
            return getattr(inner(value.__self__), value.__name__)
        if isinstance(value, FunctionType):
            return self._function(value, depth - 1)
        if holds_state(value):
            before = self._arrays_met
            parts = {name: self._if_arrays(part, depth - 1) for name, part in vars(value).items()}
            return _record(value, parts) if self._arrays_met > before else value
        return value

    def _if_arrays(self, value: Any, depth: int) -> Any:
        """Other state, such as a list of calls, stays shared with the original."""
        before, made = self._arrays_met, self.copy(value, max(depth, pytorch.is_module(value)))
        return made if self._arrays_met > before else value

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        def cell(old: CellType) -> CellType:
            with suppress(ValueError):  # not filled yet
                if (new := replaced(old.cell_contents)) is not old.cell_contents:
                    return CellType(new)
            return old

        before, replaced = self._arrays_met, partial(self._if_arrays, depth=depth)
        outside = function.__globals__
        named = {
            name: replaced(outside[name]) for name in _names(function.__code__) & outside.keys()
        }
        cells = tuple(map(cell, function.__closure__ or ()))
        defaults, keywords = map(replaced, (function.__defaults__, function.__kwdefaults__))
        if self._arrays_met == before:
            return function
        made = FunctionType(function.__code__, outside | named, None, defaults, cells)
        made.__kwdefaults__ = keywords
        return made


def _record(original: Any, parts: dict[str, Any]) -> Any:
    made = copy.copy(original)
    for name, part in parts.items():
        object.__setattr__(made, name, part)
    return made


def _names(code: CodeType) -> set[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
