"""The Python state that a call can read, and a quick test that none of it has changed.

A CUDA graph replays kernels, and no Python. So it stands for a call only while that state is what
it was at the capture, and only if the call itself changes none of it.
"""

import operator
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.backends.pytorch import gradients
from truelap.introspect import objects
from truelap.introspect.source_lines import USER, owner_of

_MOST_OBJECTS = 100_000  # with more, looking for a change would cost more than a graph saves
_LARGEST_HASHED = 64 << 20  # bytes; a larger array is data, and no counter
_address = operator.methodcaller("data_ptr")
_needs_gradient = operator.attrgetter("requires_grad")


class StateSnapshot:
    """Learning rates are left out: a graph reads them from tensors."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._views: list[Iterable[Any]] = []  # which follow their containers
        self._empty: list[Any] = []  # most of a module's containers, and quicker to test
        self._readers: list[Callable[[], Any]] = []
        self._tensors: list[Any] = []
        self._arrays: list[Any] = []  # NumPy's
        self._roots = list(roots)  # held, so that no other object can take the id of one
        waiting, seen = list(self._roots), dict[int, object]()
        while waiting and len(seen) <= _MOST_OBJECTS:
            if type(value := waiting.pop()) not in objects.PLAIN and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._open(value)
        self.is_whole = not waiting
        self._values, self._layout = self._read()

    def holds(self) -> bool:
        values, layout = self._read()
        if any(self._empty) or len(values) != len(self._values) or layout != self._layout:
            return False
        return any(all(map(same, values, self._values)) for same in (operator.is_, _is_equal))

    def contents(self) -> list[int | None]:
        """Numbers that change with what is inside the arrays. Too slow to read before each call."""
        small = (a for a in self._arrays if a.flags.writeable and a.nbytes <= _LARGEST_HASHED)
        return [*map(pytorch.version, self._tensors), *(zlib.crc32(a.tobytes()) for a in small)]

    def leaves(self) -> list[Any]:
        """The tensors in which a backward pass could leave gradients."""
        return list(filter(gradients.collects_gradient, self._tensors))

    def _read(self) -> tuple[list[Any], list[Any]]:
        values = [*chain.from_iterable(self._views), *(read() for read in self._readers)]
        return values, [*map(_address, self._tensors), *map(_needs_gradient, self._tensors)]

    def _open(self, value: Any) -> Iterable[Any]:
        """Watch what `value` holds, and return that."""
        if pytorch.is_tensor(value):
            self._tensors += [value] if pytorch.memory(value) else []
        elif arrays.framework_of(value) == "numpy":
            self._arrays.append(value)
        elif pytorch.is_optimizer(value):
            for group in value.param_groups:
                self._watch(group, [key for key in group if key != "lr"])
            self._views.append(value.param_groups)
            return [
                *self._watch(vars(value), ["state"]),
                *(g["params"] for g in value.param_groups),
            ]
        elif isinstance(value, (dict, list, deque, set)):
            view = value.values() if isinstance(value, dict) else value
            (self._views if view else self._empty).append(view)
            return list(view)
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, MethodType):
            return value.__self__, value.__func__
        elif isinstance(value, FunctionType):
            return self._open_function(value) if _is_users(value.__code__.co_filename) else ()
        elif objects.can_hold_arrays(value) and hasattr(value, "__dict__"):
            inherited = (vars(kind).values() for kind in type(value).__mro__)
            return vars(value), *(f for f in chain(*inherited) if isinstance(f, FunctionType))
        return ()

    def _open_function(self, function: FunctionType) -> Iterator[Any]:
        names = objects.names_in(function.__code__)
        for value in self._watch(function.__globals__, names):
            yield value
            is_module = isinstance(value, ModuleType) and _is_users(getattr(value, "__file__", ""))
            if is_module or (isinstance(value, type) and not objects.is_from_a_library(value)):
                yield from self._watch(vars(value), names)  # as in `config.TEMPERATURE`
        for cell in function.__closure__ or ():
            self._readers.append(partial(_content, cell))
            yield _content(cell)
        yield from (function.__defaults__, function.__kwdefaults__)

    def _watch(self, holder: Any, keys: Iterable[str]) -> list[Any]:
        present = [key for key in keys if key in holder]
        self._readers += (partial(holder.get, key) for key in present)
        return [holder[key] for key in present]


def _is_equal(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) in objects.PLAIN and one == other)


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it is not filled yet
        return None


def _is_users(filename: str | None) -> bool:
    return bool(filename) and owner_of(filename or "") == USER


def host_generators(with_pytorch: bool) -> tuple[object, ...]:
    """The states of the host's global random generators, which are equal until one draws."""
    numpy = sys.modules.get("numpy.random")
    _, words, position, *_ = numpy.get_state() if numpy else (None, None, None)
    of_pytorch = pytorch.loaded().get_rng_state().numpy().tobytes() if with_pytorch else None
    return random.getstate(), words is not None and words.tobytes(), position, of_pytorch
