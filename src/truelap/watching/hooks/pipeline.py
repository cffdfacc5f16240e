"""Finding the stages that a dataset runs for each sample."""

import inspect
import sys
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints

_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__")
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, partial)
_DEEPEST, _MOST = 6, 64
_IMMUTABLE_TYPE = 1 << 8


class Pipeline:
    def __init__(self) -> None:
        self.functions: dict[FunctionType, str] = {}
        self.helpers: dict[FunctionType, str] = {}
        self.objects: dict[type, dict[int, str]] = {}
        """Names by id. Their classes are wrapped, so that each object stays what it is."""
        self._named: Counter[str] = Counter()
        self._seen: set[object] = set()

    def add_dataset(self, dataset: Any, depth: int) -> None:
        if not depth or not self._is_new(id(dataset)):
            return
        for method in (getattr(type(dataset), name, None) for name in _ENTRIES):
            if isinstance(method, FunctionType) and not method.__module__.startswith("torch."):
                self._add_helpers(type(dataset), method)
        for key, value in list(getattr(dataset, "__dict__", {}).items()):
            members = value[:_MOST] if isinstance(value, (list, tuple)) else [value]
            if len(members) and _is_dataset(members[0]):
                for member in members:
                    self.add_dataset(member, depth - 1)
                    if type(dataset).__name__ == "ConcatDataset":
                        self._add_member(_whole(member))
            else:
                self._add_stage(key, value, depth)

    def _add_member(self, dataset: Any) -> None:
        fetch = getattr(type(dataset), "__getitem__", None)
        if fetch and is_plain_function(fetch):
            self.functions.setdefault(fetch, root_name(dataset))

    def _add_helpers(self, kind: type, method: FunctionType) -> None:
        for name in method.__code__.co_names:
            for found in (getattr(kind, name, None), method.__globals__.get(name)):
                if is_plain_function(found) and found and not name.startswith("__"):
                    self.helpers[found] = name

    def _add_stage(self, key: Any, value: Any, depth: int) -> None:
        if not depth or len(self._named) >= _MOST or isinstance(value, type):
            return
        if isinstance(value, _FUNCTIONS):
            while isinstance(value, (partial, MethodType)):
                value = value.func if isinstance(value, partial) else value.__func__
            if is_plain_function(value) and self._is_new(value):
                anonymous = key if isinstance(key, str) else "lambda"
                self.functions[value] = self._name(value.__name__.replace("<lambda>", anonymous))
        elif parts := list(_parts(value)):
            for part in parts:
                self._add_stage(*part, depth - 1)
        elif callable(value) and _is_open_class(type(value)) and self._is_new(id(value)):
            self.objects.setdefault(type(value), {})[id(value)] = self._name(type(value).__name__)

    def _is_new(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _name(self, name: str) -> str:
        self._named[name] += 1
        return name if self._named[name] == 1 else f"{name} ({self._named[name]})"


def stages_of(dataset: object) -> Pipeline:
    found = Pipeline()
    found.add_dataset(dataset, _DEEPEST)
    return found


def root_name(dataset: Any) -> str:
    """For the time that is in no stage."""
    dataset = _whole(dataset)
    iterable = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
    return f"{type(dataset).__name__}.{'__iter__' if iterable else '__getitem__'}"


def _whole(dataset: Any) -> Any:
    while type(dataset).__name__ == "Subset" and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return dataset


def _is_open_class(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def _is_dataset(value: object) -> bool:
    return isinstance(value, sys.modules["torch.utils.data"].Dataset)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """The members of a Compose, a Sequential, a list or a dict, each with its key."""
    if type(value) is dict:  # one within another is data, and may be huge
        return [item for item in islice(value.items(), _MOST) if type(item[1]) is not dict]
    if pytorch.is_module(value) and isinstance(value, sys.modules["torch"].nn.Sequential):
        return list(value.named_children())
    if callable(value):
        lists = (v for v in getattr(value, "__dict__", {}).values() if isinstance(v, (list, tuple)))
        value = next((found for found in lists if found and callable(found[0])), ())
    listed = isinstance(value, (list, tuple)) and all(map(callable, value[:_MOST]))
    return enumerate(value[:_MOST]) if listed else ()


def is_plain_function(value: object) -> bool:
    """Written in Python, not compiled, and done when it returns."""
    lazy = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    plain = isinstance(value, FunctionType) and not value.__code__.co_flags & lazy
    return plain and not hookpoints.is_compiled(value)
