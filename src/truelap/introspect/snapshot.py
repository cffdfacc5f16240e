"""The Python state that a call can read, and a quick test that none of it has changed.

A CUDA graph replays kernels, and no Python. So it stands for a call only while that state is what
it was at the capture, and only if the call itself changes none of it.
"""

import dis
import logging
import operator
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.backends.pytorch import gradients, hookpoints
from truelap.introspect import objects
from truelap.introspect.source_lines import USER, owner_of

_MOST_OBJECTS = 100_000  # with more, looking for a change would cost more than a graph saves
_LARGEST_HASHED = 64 << 20  # bytes; a larger array is data, and no counter
_address = operator.methodcaller("data_ptr")
_needs_gradient = operator.attrgetter("requires_grad")
_GENERATORS = ("Random", "RandomState", "Generator")  # of random numbers, whose state is in C
# The attributes that hold what each of these wraps.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


class StateSnapshot:
    """Learning rates are left out: a graph reads them from tensors."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.optimizers: list[Any] = []
        self.blind_spot = ""  # what it holds whose changes it cannot see, if anything
        self._views: list[Iterable[Any]] = []  # which follow their containers
        self._empty: list[Any] = []  # most of a module's containers, and quicker to test
        self._readers: list[Callable[[], Any]] = []
        self._restorers: list[Callable[[], object]] = []
        self._tensors: list[Any] = []
        self._arrays: list[Any] = []  # NumPy's
        self._roots = list(roots)  # held, so that no other object can take the id of one
        waiting, seen = [*self._roots, *hookpoints.global_hooks()], dict[int, object]()
        while waiting and len(seen) <= _MOST_OBJECTS:
            if type(value := waiting.pop()) not in objects.PLAIN and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._open(value)
        if waiting:
            self.blind_spot = "too many objects"
        self._weights = [t for t in self._tensors if t.requires_grad or gradients.is_parameter(t)]
        self._values, self._layout = self._read()

    def holds(self) -> bool:
        values, layout = self._read()
        if any(self._empty) or len(values) != len(self._values) or layout != self._layout:
            return False
        return any(all(map(same, values, self._values)) for same in (operator.is_, _is_equal))

    def restore(self) -> None:
        """Put back what containers, attributes and variables held. Tensors are not touched."""
        for restore in self._restorers:
            restore()

    def contents(self) -> list[int | None]:
        """Numbers that change with what is inside the arrays. Too slow to read before each call."""
        small = (a for a in self._arrays if a.flags.writeable and a.nbytes <= _LARGEST_HASHED)
        return [*map(pytorch.version, self._tensors), *(zlib.crc32(a.tobytes()) for a in small)]

    def leaves(self) -> list[Any]:
        """The tensors in which a backward pass could leave gradients."""
        return list(filter(gradients.collects_gradient, self._tensors))

    def _read(self) -> tuple[list[Any], list[Any]]:
        values = [*chain.from_iterable(self._views), *(read() for read in self._readers)]
        values += chain.from_iterable(map(hookpoints.hooks_of_tensor, self._weights))
        return values, [*map(_address, self._tensors), *map(_needs_gradient, self._weights)]

    def _open(self, value: Any) -> Iterable[Any]:
        """Watch what `value` holds, and return that."""
        if pytorch.is_tensor(value):
            self._tensors += [value] if pytorch.memory(value) else []
            return hookpoints.hooks_of_tensor(value)
        if isinstance(value, (dict, list, deque, set)):
            view = value.values() if isinstance(value, dict) else value
            (self._views if view else self._empty).append(view)
            self._restorers.append(partial(_refill, value, _items(value)))
            return list(view)
        if isinstance(value, tuple):
            return value
        if isinstance(value, FunctionType):
            own = self._open_function(value) if _is_users(value.__code__.co_filename) else ()
            return *own, vars(value).get("__wrapped__")
        if isinstance(value, type):
            return self._open_class(value)
        if names := next((n for kind, n in _WRAPPERS.items() if isinstance(value, kind)), None):
            return [getattr(value, name) for name in names]
        return self._open_instance(value)

    def _open_instance(self, value: Any) -> Iterable[Any]:
        if pytorch.is_optimizer(value):
            self.optimizers.append(value)
            self._views.append(groups := value.param_groups)
            for group in groups:
                self._watch(group, [key for key in group if key != "lr"])
            own = self._watch(vars(value), ["state", *hookpoints.HOOKS_OF_OPTIMIZER])
            return *own, *(group["params"] for group in groups)
        if arrays.framework_of(value) == "numpy":
            self._arrays.append(value)
        elif isinstance(value, Iterator) or type(value).__name__ in _GENERATORS:
            self.blind_spot = f"a {type(value).__name__}"
        if isinstance(value, (ModuleType, logging.Logger)) or arrays.framework_of(value):
            return ()
        in_slots = []
        if _is_users_class(type(value)):
            names = {name for name, _ in objects.attributes(value)} - {
                *getattr(value, "__dict__", ())
            }
            self._readers += (partial(getattr, value, name, None) for name in names)
            in_slots = [getattr(value, name) for name in names]
        return type(value), getattr(value, "__dict__", None), *in_slots

    def _open_class(self, kind: type) -> Iterator[Any]:
        """Of a library's class, only the functions count, as a user may have replaced some."""
        if _is_users_class(kind):
            yield from self._watch(vars(kind), [n for n in vars(kind) if n != "__slotnames__"])
        else:
            yield from (each for each in vars(kind).values() if isinstance(each, FunctionType))
        yield from kind.__bases__

    def _open_function(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        for value in self._watch(function.__globals__, _globals_in(code)):
            yield value
            if isinstance(value, ModuleType) and _is_users(vars(value).get("__file__")):
                yield from self._watch(vars(value), objects.names_in(code))  # as in `config.RATE`
        for cell in function.__closure__ or ():
            self._readers.append(partial(_content, cell))
            if (content := _content(cell)) is not None:
                self._restorers.append(partial(setattr, cell, "cell_contents", content))
            yield content
        yield from (function.__defaults__, function.__kwdefaults__)

    def _watch(self, holder: Any, keys: Iterable[str]) -> list[Any]:
        present = {key: holder[key] for key in keys if key in holder}
        self._readers += (partial(holder.get, key) for key in present)
        if isinstance(holder, dict):
            self._restorers.append(partial(holder.update, present))
        return list(present.values())


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _refill(container: Any, items: list[Any]) -> None:
    now, flat = _items(container), chain.from_iterable if isinstance(container, dict) else iter
    if len(now) != len(items) or not all(map(operator.is_, flat(now), flat(items))):
        container.clear()
        if isinstance(container, dict):
            for key, value in items:
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


def _globals_in(code: CodeType) -> set[str]:
    """Unlike `co_names` it has no attributes, of which `.step` may also be a loop's variable."""
    own = {each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname}
    return own.union(*(_globals_in(c) for c in code.co_consts if isinstance(c, CodeType)))


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return kind.__module__ == "__main__" or _is_users(file)


def _is_equal(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) in objects.PLAIN and one == other)


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it is not filled yet
        return None


@cache
def _is_users(filename: str | None) -> bool:
    return bool(filename) and owner_of(filename or "") == USER


def host_generators(with_pytorch: bool) -> tuple[object, ...]:
    """The states of the host's global random generators, which are equal until one draws."""
    numpy = sys.modules.get("numpy.random")
    _, words, position, *_ = numpy.get_state() if numpy else (None, None, None)
    of_pytorch = pytorch.loaded().get_rng_state().numpy().tobytes() if with_pytorch else None
    return random.getstate(), words is not None and words.tobytes(), position, of_pytorch
