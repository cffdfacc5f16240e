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
_DEEPEST = 6  # levels of nested datasets and transforms that are searched, to keep the search quick
_MOST_PARTS = 64  # stages in all, and items searched in one container, which may be huge data
_IMMUTABLE_TYPE = 1 << 8  # object.h: Py_TPFLAGS_IMMUTABLETYPE; such a class cannot be patched


class Pipeline:
    def __init__(self) -> None:
        self.functions: dict[FunctionType, str] = {}  # the names of stages that are functions
        self.helpers: dict[FunctionType, str] = {}  # of functions that the dataset's methods call
        self.objects: dict[type, dict[int, str]] = {}  # of objects, by the class to patch and id
        self._named: Counter[str] = Counter()
        self._seen: set[object] = set()

    def add_dataset(self, dataset: Any, depth: int) -> None:
        if not depth or not self._is_new(id(dataset)):
            return
        for method in (getattr(type(dataset), name, None) for name in _ENTRIES):
            if isinstance(method, FunctionType) and not method.__module__.startswith("torch."):
                self._add_helpers(type(dataset), method)
        for key, value in list(getattr(dataset, "__dict__", {}).items()):
            members = value[:_MOST_PARTS] if isinstance(value, (list, tuple)) else [value]
            if len(members) and isinstance(members[0], sys.modules["torch.utils.data"].Dataset):
                for member in members:
                    self.add_dataset(member, depth - 1)
                    if type(dataset).__name__ == "ConcatDataset":
                        self._add_member(_without_subsets(member))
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
        if not depth or len(self._named) >= _MOST_PARTS or isinstance(value, type):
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
        elif callable(value) and _can_patch(type(value)) and self._is_new(id(value)):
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
    """The name under which a dataset's time outside all of its stages is reported."""
    dataset = _without_subsets(dataset)
    iterable = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
    return f"{type(dataset).__name__}.{'__iter__' if iterable else '__getitem__'}"


def _without_subsets(dataset: Any) -> Any:
    while type(dataset).__name__ == "Subset" and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return dataset


def _can_patch(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """The members of a Compose, a Sequential, a list or a dict, each with its key."""
    if type(value) is dict:  # a dict inside a dict is taken for data, which may be huge
        return [item for item in islice(value.items(), _MOST_PARTS) if type(item[1]) is not dict]
    if pytorch.is_module(value) and isinstance(value, sys.modules["torch"].nn.Sequential):
        return list(value.named_children())
    if callable(value):
        lists = (v for v in getattr(value, "__dict__", {}).values() if isinstance(v, (list, tuple)))
        value = next((found for found in lists if found and callable(found[0])), ())
    listed = isinstance(value, (list, tuple)) and all(map(callable, value[:_MOST_PARTS]))
    return enumerate(value[:_MOST_PARTS]) if listed else ()


def is_plain_function(value: object) -> bool:
    """Whether this is a Python function that is not compiled, a generator or a coroutine."""
    lazy = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    plain = isinstance(value, FunctionType) and not value.__code__.co_flags & lazy
    return plain and not hookpoints.is_compiled(value)
