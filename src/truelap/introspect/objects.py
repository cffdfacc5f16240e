"""The one way in which truelap looks into users' objects, and rebuilds them with other parts.

Built-in containers are always opened. For anything else the caller gives a policy: one of the
predicates here, from the narrowest, `nothing_else`, to the widest, `is_instance`.
"""

import copy
import dataclasses
import operator
import sys
import types
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from itertools import count, islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

from truelap.backends import pytorch
from truelap.backends.arrays import framework_of
from truelap.core.log import tolerating
from truelap.introspect.source_lines import FRAMEWORKS

CONTAINERS = (dict, UserDict, list, tuple, deque, set, frozenset)
PLAIN = (int, float, bool, str, bytes, type(None))
_CODE = (partial, FunctionType, MethodType, BuiltinMethodType)
_DEEPEST = 6  # levels that `arrays_in` searches; a model in a closure in a partial needs four
_MOST_ITEMS = 1000  # items searched in one container, so that a huge list of numbers costs little

Policy = Callable[[Any], bool]
Parts = Iterable[tuple[Any, Any]]  # (key, part); a key is an index, a mapping's key or an Attribute


class Attribute(str):
    """The key of a part that is an attribute, and not an item."""


def nothing_else(value: object) -> bool:
    return False


def is_record(value: object) -> bool:
    """Whether a value is a mapping, a dataclass instance or a SimpleNamespace."""
    has_fields = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return has_fields or isinstance(value, (Mapping, types.SimpleNamespace))


def is_data(value: object) -> bool:
    """Whether a value is a container or a record."""
    return isinstance(value, CONTAINERS) or is_record(value)


def can_hold_arrays(value: object) -> bool:
    """True of records, functions, PyTorch modules and optimizers, and objects of other classes.

    Other classes are those from neither the standard library nor a framework.
    """
    other = not is_from_a_library(type(value))
    known = isinstance(value, _CODE) or pytorch.is_module(value) or pytorch.is_optimizer(value)
    return known or is_record(value) or (other and is_instance(value))


def is_from_a_library(kind: type) -> bool:
    """Whether a class is the standard library's or a framework's."""
    package = str(kind.__module__).partition(".")[0]
    return package in sys.stdlib_module_names or package in FRAMEWORKS


def is_instance(value: object) -> bool:
    """Whether a value is anything but a class, a Python module or a function."""
    return not isinstance(value, (type, types.ModuleType, FunctionType))


def parts(value: Any, opens: Policy, step: int = 1) -> Parts:
    """What `value` holds directly; of a container, only every `step`th item."""
    if not (isinstance(value, CONTAINERS) or opens(value)):
        return ()
    if isinstance(value, Mapping):
        return islice(value.items(), 0, None, step)
    if isinstance(value, CONTAINERS):
        return zip(count(0, step), islice(value, 0, None, step))
    if isinstance(value, partial):
        return [(None, value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, FunctionType):
        return _captured_values(value)
    if isinstance(value, (MethodType, BuiltinMethodType)):
        return [(None, value.__self__)]
    return enumerate(value.parameters()) if pytorch.is_module(value) else attributes(value)


def attributes(value: object) -> Iterator[tuple[Attribute, Any]]:
    """The names and values in an object's `__dict__` and in its slots."""
    yield from ((Attribute(name), part) for name, part in getattr(value, "__dict__", {}).items())
    for kind in (kind for kind in type(value).__mro__ if "__slots__" in vars(kind)):
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                yield Attribute(name), getattr(value, name)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code names, in its inner functions too."""
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _captured_values(function: FunctionType) -> Iterator[tuple[tuple[str, Any], Any]]:
    """The globals that a function names, the contents of its closure, and its defaults."""
    for name in sorted(names_in(function.__code__) & function.__globals__.keys()):
        yield ("global", name), function.__globals__[name]
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # the cell is not filled yet
            yield ("cell", index), cell.cell_contents
    yield ("defaults", "positional"), function.__defaults__
    yield ("defaults", "keyword"), function.__kwdefaults__


def rebuilt(value: Any, new: Parts) -> Any:
    """A shallow copy of `value` with `new` in place of its parts. Not for a PyTorch module."""
    pairs = dict(new)
    items = list(pairs.values())
    if isinstance(value, (tuple, frozenset)):
        same = all(map(operator.is_, items, value))
        return value if same else getattr(value, "_make", type(value))(items)
    if isinstance(value, partial):
        keywords = {name: pairs[name] for name in value.keywords}
        return type(value)(items[0], *items[1 : 1 + len(value.args)], **keywords)
    if isinstance(value, FunctionType):
        return _rebuilt_function(value, pairs)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, items[0])
    if isinstance(value, BuiltinMethodType):
        return getattr(items[0], value.__name__)
    by_attribute = any(isinstance(key, Attribute) for key in pairs)
    if isinstance(value, Mapping) and not (by_attribute or isinstance(value, MutableMapping)):
        return pairs
    if base := next((kind for kind in (list, deque, set) if isinstance(value, kind)), None):
        made: Any = base.__new__(type(value))  # a subclass's constructor may take other arguments
        base.__init__(made, items, *([value.maxlen] if base is deque else []))
        pairs = dict(attributes(value))
    elif isinstance(value, dict) and hasattr(type(value), "__getattr__"):
        made = dict.__new__(type(value))  # on Python 3.10, copy asks it for `__getstate__`
        vars(made).update(vars(value))
    else:
        made = copy.copy(value)
    for key, part in pairs.items():
        (object.__setattr__ if isinstance(key, Attribute) else operator.setitem)(made, key, part)
    return made


def _rebuilt_function(function: FunctionType, new: Mapping[tuple[str, Any], Any]) -> FunctionType:
    named = {name: part for (place, name), part in new.items() if place == "global"}
    # A cell that keeps its content stays shared, so that `nonlocal` still reaches the original.
    cells = tuple(
        types.CellType(new["cell", i])
        if ("cell", i) in new and new["cell", i] is not cell.cell_contents
        else cell
        for i, cell in enumerate(function.__closure__ or ())
    )
    defaults = new["defaults", "positional"]
    made = FunctionType(function.__code__, function.__globals__ | named, None, defaults, cells)
    made.__kwdefaults__ = new["defaults", "keyword"]
    return made


def arrays_in(value: object) -> list[Any]:
    """The arrays of any framework inside `value`, including those that a function refers to."""
    found, seen, level = list[Any](), set[int](), [value]
    for _ in range(_DEEPEST):
        level = list({id(part): part for part in level if id(part) not in seen}.values())
        seen.update(map(id, level))
        found += filter(framework_of, level)
        level = [part for holder in level for _, part in _first_parts(holder)]
    return found


def _first_parts(holder: object) -> Parts:
    with tolerating("looking into an object"):  # which runs the object's own code
        return list(islice(parts(holder, can_hold_arrays), _MOST_ITEMS))
    return ()


def named_parts(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """`value` and all that `arrays_in` would look at inside it, by names such as `batch['x']`.

    A PyTorch module is not opened.
    """
    seen, level = set[int](), [(name, value)]
    for _ in range(_DEEPEST):
        inside = []
        for place, holder in level:
            if type(holder) not in PLAIN and id(holder) not in seen:
                seen.add(id(holder))
                yield place, holder
                held = () if pytorch.is_module(holder) else _first_parts(holder)
                inside += [(place_of(place, holder, key), part) for key, part in held]
        level = inside


def place_of(name: str, holder: object, key: Any) -> str:
    """The name of the part of `holder` that `parts` gives under `key`."""
    if isinstance(holder, FunctionType):
        kind, which = key
        if kind == "defaults":
            return f"{which} defaults"
        return str(holder.__code__.co_freevars[which] if kind == "cell" else which)
    if key is None and isinstance(holder, _CODE):
        return name
    if framework_of(key):  # as in an optimizer's state; printing it would wait for a GPU
        return f"{name}[an array]"
    return f"{name}.{key}" if isinstance(key, Attribute) else f"{name}[{key!r}]"


def bytes_of(arrays: list[Any]) -> int:
    total = 0
    for array in arrays:
        with suppress(RuntimeError, AttributeError):  # sparse and nested tensors have no one size
            total += int(array.nbytes)
    return total
