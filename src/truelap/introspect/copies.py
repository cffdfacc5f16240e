"""Copies of a function and its arguments, with every array replaced."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.introspect.objects import (
    CONTAINERS,
    PLAIN,
    attributes,
    can_hold_arrays,
    is_record,
    parts,
    rebuilt,
)

_DEEPEST = 4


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
        if type(value) in PLAIN:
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
        if depth and pytorch.is_module(value):
            return pytorch.copy_module(value, inner)
        # A mapping of another class may write through to a store that its copy would share.
        unusual = isinstance(value, Mapping) and not isinstance(value, CONTAINERS)
        is_data = isinstance(value, CONTAINERS) or (is_record(value) and not unusual)
        if is_data or (depth and isinstance(value, (partial, MethodType))):
            made = rebuilt(value, [(k, inner(part)) for k, part in parts(value, can_hold_arrays)])
            for key in list(filter(pytorch.is_tensor, value)) if isinstance(value, dict) else ():
                made[inner(key)] = made.pop(key)  # as in an optimizer's state
            return made
        if not (depth and can_hold_arrays(value)):
            return value
        before, held = (
            self._arrays_met,
            attributes(value) if unusual else parts(value, can_hold_arrays),
        )
        new = [(key, self._if_arrays(part, depth - 1)) for key, part in held]
        return rebuilt(value, new) if self._arrays_met > before else value

    def _if_arrays(self, value: Any, depth: int) -> Any:
        """Other state, such as a list of calls, stays shared with the original."""
        before, made = self._arrays_met, self.copy(value, max(depth, pytorch.is_module(value)))
        return made if self._arrays_met > before else value
