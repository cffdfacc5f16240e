"""What a graph has to know of a call's arguments and of its result."""

from collections.abc import Hashable, Mapping
from typing import Any

from truelap.backends import pytorch
from truelap.introspect import objects


class GivenArguments:
    """`kind` says all about them but their tensors' values, and what is inside `others`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Any] = []  # each one once
        self.others: list[Any] = []  # objects that a graph cannot copy, and so knows by identity
        self.kind = self._kind_of((args, kwargs))

    def have_changed(self) -> bool:
        """Whether a call has put something else into one of their containers."""
        now = GivenArguments(self.args, self.kwargs)
        return now.kind != self.kind or [*map(id, now.tensors)] != [*map(id, self.tensors)]

    def _kind_of(self, value: Any) -> Hashable:
        if pytorch.is_tensor(value):
            known = self.tensors
            place = next((i for i, each in enumerate(known) if each is value), len(known))
            known[place : place + 1] = [value]
            return place, value.dtype, pytorch.memory(value) and (value.shape, value.stride())
        if type(value) in objects.PLAIN:
            return type(value).__name__, value
        if _is_copied(value):
            held = objects.parts(value, objects.is_record)
            return type(value), *((key, self._kind_of(part)) for key, part in held)
        self.others.append(value)
        return id(value)


def can_copy_out(result: Any, given: GivenArguments) -> bool:
    """Whether a result holds only tensors, plain values, and objects that the call was given."""
    if _is_copied(result):
        held = objects.parts(result, objects.is_record)
        return all(can_copy_out(part, given) for _, part in held)
    is_given = any(result is other for other in given.others)
    return is_given or pytorch.is_tensor(result) or type(result) in objects.PLAIN


def _is_copied(value: object) -> bool:
    """Whether `with_tensors` looks inside it."""
    is_custom = isinstance(value, Mapping) and not isinstance(value, objects.CONTAINERS)
    return objects.is_data(value) and not is_custom
