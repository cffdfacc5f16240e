"""The arrays that some calls reach: their given values, and the gradients that they collect."""

import io
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from truelap.backends import array_values, arrays, pytorch
from truelap.backends.pytorch import gradients
from truelap.backends.pytorch.landmarks import COMPILED_INSIDE
from truelap.core.log import tolerating
from truelap.features.correctness.training_state import REFILLABLE, Bindings
from truelap.introspect.objects import bytes_of, can_hold_arrays, named_parts
from truelap.introspect.outputs import all_numbers

Call = tuple[Callable[..., object], tuple[Any, ...]]

# Bytes of copies. Beyond this they would crowd out the calls, so those of arguments go to the
# host, and other arrays get none: a function may refer to a whole dataset.
_MOST_SAVED = 2 << 30
_SAMPLED = 64  # values that tell whether two arrays are copies of each other
_ROUNDING = 1e-2  # the relative difference between such copies in different precisions


@dataclass(eq=False)
class Held:
    """An array or a list of numbers that a call reaches."""

    name: str  # the same for copies that different calls have
    array: Any
    is_argument: bool
    is_weight: bool  # a parameter or buffer of a module, of which a call may keep a folded copy
    reached_by: set[str] = field(default_factory=set)
    given: Any = None  # a copy of its values; None if there is no room or they cannot be read
    is_writable: bool = False
    gradient: Any = None  # its `.grad` at the start
    given_gradient: Any = None

    @property
    def dtype(self) -> str:
        return arrays.dtype_of(self.given if isinstance(self.array, list) else self.array)

    def read(self) -> Any:
        is_list = isinstance(self.array, list)
        return arrays.to_numpy(self.array) if is_list else array_values.readable(self.array)

    def write(self, values: Any) -> None:
        if isinstance(self.array, list):
            self.array[:] = values.tolist()
        elif self.is_writable:
            array_values.overwrite(self.array, values)


class _Copies:
    """Makes copies of arrays, within a limit on their bytes."""

    _bytes = 0

    def save(self, array: Any, is_needed: bool = False) -> Any:
        total = self._bytes + bytes_of([array])
        is_plain = pytorch.memory(array) if pytorch.is_tensor(array) else not arrays.is_key(array)
        if is_plain and (is_needed or total <= _MOST_SAVED):
            with suppress(RuntimeError, TypeError, MemoryError):
                values = array_values.snapshot(array, on_host=total > _MOST_SAVED)
                self._bytes = total
                return values
        return None


class ProgramState:
    """Notes what calls reach before they first run, and puts it back as it was."""

    def __init__(
        self,
        calls: Mapping[str, Call],
        ignoring: Collection[int] = (),
        keeps_all_that_trains: bool = False,
    ) -> None:
        """`ignoring` has the ids of objects to leave out. With `keeps_all_that_trains`, parameters
        that are not frozen get a copy however large they are.
        """
        self._ignoring, self._keeps_all_that_trains = ignoring, keeps_all_that_trains
        self.held: list[Held] = []
        self.streams: list[str] = []  # arguments that a call uses up
        self.has_graph = False  # whether a call reaches an autograd graph that was built earlier
        self._by_id: dict[int, Held] = {}
        self._copies = _Copies()
        self._bindings = Bindings(partial(self._copies.save, is_needed=keeps_all_that_trains))
        for caller, (fn, args) in calls.items():
            for number, argument in enumerate(args, 1):
                self._search(caller, f"argument {number}", argument, is_argument=True)
            self._search(caller, "", fn, is_argument=False)
        if len(calls) > 1:
            self._name_copies_alike()

    def replaced_gradient_bytes(self) -> int:
        """The GPU memory of the given gradients that only this state still keeps alive."""
        given = (
            h.gradient
            for h in self.held
            if h.gradient is not None and h.gradient is not h.array.grad
        )
        return bytes_of([gradient for gradient in given if gradient.is_cuda])

    def open_to(self, caller: str) -> list[Held]:
        """What a call reaches, and what it may reach unseen: all but the copies of its own."""
        own = {held.name for held in self.held if caller in held.reached_by}
        return [held for held in self.held if caller in held.reached_by or held.name not in own]

    def restore_unless_faulted(self) -> None:
        with tolerating("putting back the inputs", RuntimeError):  # as after a fault on the GPU
            self.restore()

    def restore(self) -> None:
        """Put back the given values and gradients."""
        self.restore_values()
        for held in self.held:
            if gradients.collects_gradient(held.array):
                held.array.grad = held.gradient
                if held.given_gradient is not None:
                    array_values.overwrite(held.gradient, held.given_gradient)

    def restore_values(self) -> None:
        """Put back the given values, and the state of optimizers, schedulers and containers."""
        for held in self.held:
            if held.is_writable:
                held.write(held.given)
        self._bindings.restore()

    def _search(self, caller: str, name: str, value: object, is_argument: bool) -> None:
        for place, part in named_parts(name, value):
            place = place.lstrip(".")
            if id(part) in self._ignoring:
                continue
            if pytorch.is_module(part):
                for own, tensor in (*part.named_parameters(), *part.named_buffers()):
                    full = f"{place}.{own}".replace(f"{COMPILED_INSIDE}.", "").lstrip(".")
                    self._hold(caller, full, tensor, is_argument, is_weight=True)
            elif pytorch.is_optimizer(part):
                self._hold_optimizer(caller, place, part)
            elif arrays.framework_of(part) or (is_argument and _is_list_of_numbers(part)):
                is_weight = gradients.is_parameter(part) and not is_argument
                self._hold(caller, place, part, is_argument, is_weight)
            elif is_argument and type(part) in REFILLABLE:
                self._bindings.keep(part)
            elif gradients.is_scheduler_or_scaler(part):
                for each in gradients.with_chained(part):
                    self._bindings.keep_with_tensors(vars(each))
                if optimizer := getattr(part, "optimizer", None):
                    self._hold_optimizer(caller, place, optimizer)
            elif is_argument and isinstance(part, (Iterator, io.IOBase)):
                self.streams += [] if place in self.streams else [place]
            elif is_argument and can_hold_arrays(part) and not callable(part):
                self._bindings.keep(getattr(part, "__dict__", {}))  # as a key-value cache grows

    def _hold_optimizer(self, caller: str, name: str, optimizer: Any) -> None:
        self._bindings.keep_optimizer(optimizer)
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        for number, parameter in enumerate(parameters):
            self._hold(caller, f"{name}'s parameter {number}", parameter, False, is_weight=True)

    def _hold(self, caller: str, name: str, array: Any, is_argument: bool, is_weight: bool) -> None:
        if gradients.is_in_graph(array):
            self.has_graph = True
            for number, leaf in enumerate(gradients.leaves_behind(array), 1):
                self._hold(caller, f"leaf {number} behind {name}", leaf, False, is_weight=True)
        if (held := self._by_id.get(id(array))) is None:
            held = self._by_id[id(array)] = Held(name, array, is_argument, is_weight)
            self.held.append(held)
            if isinstance(array, list):
                held.given, held.is_writable = arrays.to_numpy(array), True
            elif (
                given := self._copy_of(array, is_argument and not is_weight, is_weight)
            ) is not None:
                held.given, held.is_writable = given, array_values.is_writable(array)
            if gradients.collects_gradient(array) and array.grad is not None:
                held.gradient = array.grad
                if array_values.is_writable(array.grad):
                    held.given_gradient = self._copies.save(array.grad, self._keeps_all_that_trains)
        elif "'s parameter " in held.name:
            held.name = name  # a module's name for it says more than an optimizer's
        held.reached_by.add(caller)

    def _copy_of(self, array: Any, is_input: bool, is_weight: bool) -> Any:
        if not self._keeps_all_that_trains:
            return self._copies.save(array, is_input)
        is_frozen = gradients.is_parameter(array) and not array.requires_grad
        return self._copies.save(array, (is_input or is_weight) and not is_frozen)

    def _name_copies_alike(self) -> None:
        """Give one name to equal arrays of different calls, and different names to all others."""
        by_shape: dict[object, list[list[Held]]] = defaultdict(list)
        samples: dict[Held, Any] = {}
        taken: set[str] = set()

        def are_copies(one: Held, other: Held) -> bool:
            for held in {one, other} - samples.keys():
                samples[held] = _sample(held.given)
            near = {"rtol": _ROUNDING, "atol": 1e-7, "equal_nan": True}
            return bool(sys.modules["numpy"].allclose(samples[one], samples[other], **near))

        for held in self.held:
            is_numeric = held.given is not None and array_values.kind_of(held.given) in "biufc"
            groups = by_shape[tuple(held.given.shape) if is_numeric else held.name]
            free = (g for g in groups if not any(held.reached_by & h.reached_by for h in g))
            if group := next((g for g in free if not is_numeric or are_copies(g[0], held)), None):
                held.name = group[0].name
                group.append(held)
            else:
                while held.name in taken:
                    held.name += "'"
                groups.append([held])
            taken.add(held.name)


def _is_list_of_numbers(value: Any) -> bool:
    plain = type(value) is list and len(value) > 0 and type(value[0]) in (int, float)
    return plain and all_numbers(value)


def _sample(values: Any) -> Any:
    step = math.prod(values.shape) // _SAMPLED + 1
    return arrays.to_numpy(values.reshape(-1)[::step])
