"""Copies of a function and its arguments, with every array replaced."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.introspect import objects
from truelap.introspect.objects import CONTAINERS, can_hold_arrays, parts, rebuilt

_DEEPEST = 4  # levels of objects and functions to enter, so as not to copy the whole program


def with_data_replaced(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of `value` with `convert` applied to the arrays in its containers and records."""
    return _Copier(convert).copy(value, 0)


def with_arrays_replaced(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy that also converts the arrays in PyTorch modules, objects, closures and globals."""
    return _Copier(convert).copy(value, _DEEPEST)


class _Copier:
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        # By id: the original (so that its id is not reused), its copy, and whether it has arrays.
        self._done: dict[int, tuple[Any, Any, bool]] = {}
        self._arrays_met = 0

    def copy(self, value: Any, depth: int) -> Any:
        """Copy a value. One that is met twice is copied once, so what was shared stays shared."""
        if type(value) in objects.PLAIN:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value, False  # a cycle finds this, and ends there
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
        custom_mapping = isinstance(value, Mapping) and not isinstance(value, CONTAINERS)
        is_data = objects.is_data(value) and not custom_mapping
        if is_data or (depth and isinstance(value, (partial, MethodType))):
            made = rebuilt(value, [(k, inner(part)) for k, part in parts(value, can_hold_arrays)])
            for key in list(filter(pytorch.is_tensor, value)) if isinstance(value, dict) else ():
                made[inner(key)] = made.pop(key)  # an optimizer's state has tensors as keys
            if depth and isinstance(value, CONTAINERS) and made is not value:
                for name, part in objects.attributes(value):  # a subclass may have them, too
                    object.__setattr__(made, name, self._copy_if_has_arrays(part, depth - 1))
            return made
        if not (depth and can_hold_arrays(value)):
            return value
        before = self._arrays_met
        held = objects.attributes(value) if custom_mapping else parts(value, can_hold_arrays)
        new = [(key, self._copy_if_has_arrays(part, depth - 1)) for key, part in held]
        return rebuilt(value, new) if self._arrays_met > before else value

    def _copy_if_has_arrays(self, value: Any, depth: int) -> Any:
        """Copy a value only if it holds arrays. Other state, such as a log, stays shared."""
        before, made = self._arrays_met, self.copy(value, max(depth, pytorch.is_module(value)))
        return made if self._arrays_met > before else value
