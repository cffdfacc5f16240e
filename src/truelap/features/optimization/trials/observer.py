"""Recording a trial's steps, in its own process: first their values, and then their times."""

import math
import random
import re
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from truelap.backends import arrays, devices, pytorch
from truelap.backends.pytorch import rerouting
from truelap.core.log import log, tolerating
from truelap.features.optimization.graphing.graphed_call import NoGraphWarning
from truelap.features.optimization.proof.sketches import (
    UPDATE,
    Quantity,
    Sketch,
    StepSketches,
    leaves,
    nudge,
    sketch,
)
from truelap.features.optimization.trials import diagnosing
from truelap.features.optimization.trials.orders import Measured, Order
from truelap.features.optimization.trials.step_timer import FEWEST_STEPS, StepTimer
from truelap.features.training.api import watch
from truelap.introspect import objects
from truelap.introspect.snapshot import host_generators
from truelap.system import environment, rank_identity

_MOST_REPEATS = 3  # of one name in a step, such as the loss of each accumulated batch
_DROPOUT = re.compile(r"drop(out|_?p|_?rate)|layerdrop")


class Observer:
    def __init__(self, order: Order, checked_steps: int) -> None:
        self.order, self.checked_steps, self.measured = order, checked_steps, Measured()
        self.weights: dict[str, Any] = {}
        self.timer: StepTimer | None = None
        self._known: set[int] = set()
        self._before: dict[str, Sketch] = {}  # each weight at the start of the step
        self._now: StepSketches = {}
        self._device: Any = None
        self._began = 0.0
        self._watch, self._watching = watch(), ExitStack()
        if order.diagnoses:
            self._watching.enter_context(self._watch)
        warnings.simplefilter("error", NoGraphWarning)  # the reason why the remedy is of no use
        identity = rank_identity.from_environment()
        self.rank = identity.rank if identity else 0
        if not order.checks:
            rerouting.compile_in_this_process()

    @property
    def is_checking(self) -> bool:
        return self.order.checks and self.measured.count < self.checked_steps

    def begin(self, device: Any) -> None:
        if in_group := pytorch.rank_and_size():  # Lightning gives its ranks no RANK variable
            self.rank = in_group[0]
        if self.order.other_masks:
            pytorch.loaded().manual_seed(pytorch.loaded().initial_seed() + 1)
        self._began, self.measured.generators = time.monotonic(), host_generators(False)
        self._device, self.timer = device, StepTimer(device, self.order.window, self.order.too_slow)

    def add_model(self, name: str, model: Any) -> None:
        for layer, attribute in dropout_rates(model) if self.order.without_dropout else ():
            setattr(layer, attribute, 0.0)
        self.add_weights((f"{name}.{own}".lstrip("."), w) for own, w in model.named_parameters())

    def add_weights(self, named: Iterable[tuple[str, Any]]) -> None:
        for name, weight in named:
            if id(weight) not in self._known:
                self._known.add(id(weight))
                self.weights[name] = weight
                if self.order.nudge:
                    with tolerating(f"nudging {name}"):
                        nudge(weight, self.order.nudge, len(self.weights))

    def note_weights(self, again: bool = False) -> None:
        """Note those that can learn, so as to find their update when the step ends."""
        for name, weight in self.weights.items() if self.is_checking else ():
            is_lazy = pytorch.loaded().nn.parameter.is_lazy(weight)
            is_due = weight.requires_grad and not is_lazy and (again or name not in self._before)
            if is_due and (found := self._sketch(name, weight)):
                self._before[name] = found

    def note(self, kind: Quantity, name: str, value: Any, is_returned: bool = False) -> None:
        """What `is_returned` to a user's code is looked into further, and must keep its dtype."""
        opens = objects.can_hold_arrays if is_returned else objects.is_record
        typed = (
            {place for place, _ in leaves(name, value, objects.is_record)} if is_returned else ()
        )
        for place, leaf in leaves(name, value, opens) if self.is_checking else ():
            names = (place, *(f"{place} (call {n + 1})" for n in range(1, _MOST_REPEATS)))
            if not (free := next((each for each in names if (kind, each) not in self._now), None)):
                continue
            if type(leaf) in objects.PLAIN:
                self._now[kind, free] = Sketch(f"the value {leaf!r}")
            elif arrays.framework_of(leaf) and (found := self._sketch(place, leaf, place in typed)):
                self._now[kind, free] = found
            elif is_returned and place not in self.measured.unreadable:
                self.measured.unreadable.append(place)

    def _sketch(self, name: str, array: Any, with_dtype: bool = False) -> Sketch | None:
        try:
            return sketch(array, with_dtype)
        except (RuntimeError, TypeError, ValueError) as error:  # as for nested or quantized ones
            if pytorch.gpu_started():
                pytorch.loaded().cuda.synchronize()  # a fault on the GPU must fail the trial
            log(f"{name} cannot be read", error)
            self.measured.unreadable += [name] * (name not in self.measured.unreadable)
            return None

    def note_state(self, name: str, holder: Any) -> None:
        """Note what a step may change besides its results: buffers, counters and lists."""
        if not self.is_checking or pytorch.is_optimizer(holder):  # its update speaks for it
            return
        holders = (
            holder.named_modules(prefix=name) if pytorch.is_module(holder) else [(name, holder)]
        )
        for place, each in holders:
            held: Iterable[tuple[Any, Any]] = objects.parts(each, objects.can_hold_arrays)
            if pytorch.is_module(each):
                buffers = ((objects.Attribute(k), v) for k, v in each.named_buffers(recurse=False))
                held = [*buffers, *(pair for pair in objects.attributes(each) if pair[0][0] != "_")]
            for key, part in () if isinstance(each, (list, deque)) else held:
                self._note_variable(objects.place_of(place, each, key).lstrip("."), part)

    def _note_variable(self, name: str, value: Any) -> None:
        if type(value) in (int, bool):
            self._now[Quantity.STATE, name] = Sketch(f"the value {value}")
        elif isinstance(value, (list, dict, deque)):
            self._now[Quantity.STATE, name] = Sketch(f"a length of {len(value)}")
            if value and not isinstance(value, dict) and pytorch.is_tensor(value[-1]):
                self._note_variable(f"{name}[-1]", value[-1])
        elif pytorch.is_tensor(value) and id(value) not in self._known:
            self.note(Quantity.STATE, name, value)

    def end_step(self, items: int = 1, may_stop: bool = True) -> bool:
        """Returns whether the trial has seen enough."""
        assert self.timer
        if self.is_checking:
            self._note_update()
            self.measured.steps.append(self._now)
            self._now = {}
        self.measured.count += 1
        self.timer.end_step(self.measured.count > self.checked_steps, items)
        if self.measured.count < self.checked_steps:
            return False
        self.measured.is_complete = not self.order.window or self.timer.has_enough(may_stop)
        return self.measured.is_complete

    def _note_update(self) -> None:
        """All updates count as one, since Adam turns a gradient's mere noise into a full step."""
        before = dict(self._before)
        self.note_weights(again=True)
        after = [self._before[name] for name in before]
        changes = [self._before[name].sums - old.sums for name, old in before.items()]
        size, not_finite = sum(s.size for s in after), sum(s.not_finite for s in after)
        if not_finite or any(change.any() for change in changes):
            sums, base = np.concatenate(changes), math.hypot(*(each.norm for each in after))
            self._now[UPDATE] = Sketch(f"{size} values", sums, size, False, not_finite, base)

    def finish(self, generates: bool) -> Measured:
        measured = self.measured
        measured.steps_needed = self.checked_steps + FEWEST_STEPS
        self._watching.close()
        if self.order.diagnoses:
            measured.causes, measured.advice = diagnosing.read(self._watch.result)
        if self.timer:
            # A prompt's first token is slow, and no stall.
            measured.step = self.timer.mean_step(drops_slowest=not generates)
            measured.compiling = self.timer.compiling(measured.step or 0.0)
            measured.stepping = time.monotonic() - self._began - measured.surveying
            measured.memory = _peak_memory(self._device)
        if self.order.surveys:
            with closing(devices.in_use()) as backend:
                measured.environment = environment.describe(backend.gpus())
        return measured


def seed_generators() -> None:
    """For a program that sets no seed itself."""
    identity = rank_identity.from_environment()
    for seed in (random.seed, np.random.seed, pytorch.loaded().manual_seed):
        seed(identity.rank if identity else 0)


def dropout_rates(model: Any) -> Iterator[tuple[Any, str]]:
    """Each layer, and its attribute, that holds a rate of dropout that is in use."""
    for layer in (layer for layer in model.modules() if layer.training):
        is_dropout = re.search("Drop|StochasticDepth", type(layer).__name__)
        for name, value in list(vars(layer).items()):
            is_rate = _DROPOUT.search(name) or (is_dropout and name == "p")
            if is_rate and type(value) is float and 0 < value < 1:
                yield layer, name


def _peak_memory(device: Any) -> int | None:
    """On a GPU that is the allocator's whole pool, as a CUDA graph holds more than it allocates."""
    if device.type == "cuda":
        return int(pytorch.loaded().cuda.max_memory_reserved(device))
    with suppress(OSError):
        found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        return int(found[1]) * 1024 if found and device.type == "cpu" else None
    return None
