"""The state of optimizers, schedulers and containers, which calls change by rebinding it."""

import operator
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from truelap.backends import array_values, pytorch
from truelap.backends.pytorch import gradients

REFILLABLE = (list, dict, set, deque, bytearray)


class Bindings:
    """Notes what some containers and objects hold, and puts that back."""

    def __init__(self, save: Callable[[Any], Any]) -> None:
        """`save` copies a tensor's values, or returns None if there is no room for them."""
        self._save = save
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[Any, Any]] = {}
        self._optimizers: dict[int, tuple[Any, set[int]]] = {}  # with the ids of its state's keys
        self._retired: set[int] = set()

    def keep(self, container: Any) -> None:
        self._containers.setdefault(id(container), (container, container.copy()))

    def keep_with_tensors(self, state: dict[Any, Any]) -> None:
        """Keep a dict of plain state, with the lists and the values of the tensors in it."""
        if id(state) not in self._containers:
            self.keep(state)
            for key, part in state.items():
                if type(part) is list and key != "params":
                    self.keep(part)
                elif pytorch.is_tensor(part) and (values := self._save(part)) is not None:
                    self._tensors[id(part)] = part, values

    def keep_optimizer(self, optimizer: Any) -> None:
        self._optimizers.setdefault(id(optimizer), (optimizer, set(map(id, optimizer.state))))
        for state in (*optimizer.param_groups, *optimizer.state.values()):
            self.keep_with_tensors(state)

    def restore(self) -> None:
        for container, content in self._containers.values():
            if isinstance(container, (list, bytearray)):
                container[:] = content
            elif len(container) != len(content) or not _same_items(container, content):
                container.clear()
                (container.extend if isinstance(container, deque) else container.update)(content)
        for tensor, values in self._tensors.values():
            array_values.overwrite(tensor, values)
        for optimizer, given in self._optimizers.values():
            self._forget_new_state(optimizer, given)

    def _forget_new_state(self, optimizer: Any, given: set[int]) -> None:
        """A CUDA graph may have captured state that an optimizer gained, so that is not freed."""
        new = [parameter for parameter in optimizer.state if id(parameter) not in given]
        tensors = gradients.optimizer_state(optimizer, new)
        for tensor in tensors:
            array_values.overwrite(tensor, 0)
        if any(group.get("capturable") for group in optimizer.param_groups):
            return
        for parameter in new:
            del optimizer.state[parameter]
        if id(optimizer) not in self._retired and tensors:
            self._retired.add(id(optimizer))
            if gradients.may_be_captured(tensors):
                weakref.finalize(optimizer, tensors.clear)


def _same_items(one: Any, other: Any) -> bool:
    pairs = [(one, other), *([(one.values(), other.values())] if isinstance(one, dict) else [])]
    return all(all(map(operator.is_, *pair)) for pair in pairs)
