"""What the memory holds at a step's peak: weights, gradients, optimizer state, activations."""

import time
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate, count
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import Allocation
from truelap.backends.pytorch.gradients import optimizer_state
from truelap.features.profiling.model_names import ModelNames
from truelap.features.profiling.scopes import ScopeTracer
from truelap.trace.cells import OUTSIDE

WEIGHTS, GRADIENTS, STATE, ACTIVATIONS = "weights", "gradients", "optimizer", "activations"

Blocks = dict[int, int]  # bytes, by address
Split = dict[str, int | None]


def storage_of(tensor: Any) -> tuple[int, int]:
    """The address and the bytes of all the memory behind a tensor; zeros if it has none."""
    if not pytorch.memory(tensor):
        return 0, 0
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


class MemoryWatch:
    """Follows one GPU's allocator, or with no `gpu`, the tensors that operators make on the CPU."""

    def __init__(self, names: ModelNames, gpu: int | None, own_bytes: int = 0) -> None:
        """`own_bytes` of the memory in use are truelap's."""
        self._names, self._gpu, self._own_bytes = names, gpu, own_bytes
        self._events: list[Allocation] = []
        self._alive: Blocks = {}  # on a CPU
        self._gradients: list[tuple[float, Blocks]] = []  # at the start, and after each backward
        self.split: Split = {}

    @contextmanager
    def following(self, tracer: ScopeTracer) -> Iterator[None]:
        """Follow the steps in the block, and then fill in `split`."""
        tracer.after_backward.append(self._note_gradients)
        self._note_gradients()
        watch = nullcontext() if self._gpu is None else pytorch.watching_memory(self._gpu)
        epoch = time.time() - time.perf_counter()
        with watch as history:
            if self._gpu is None:
                self.note_results([p.grad for p in self._parameters()])
                self._gradients[0] = time.time(), self._gradients[0][1]
            yield
        if history or self._gpu is None:
            in_use, events = history or (None, list(self._events))
            self.split = self._at_peak(in_use, events, tracer, epoch)

    def note_results(self, result: Any) -> None:
        """On a CPU, note the new tensors in an operator's result, and later when they are freed."""
        parts = result if isinstance(result, (list, tuple)) else [result]
        for tensor in (part for part in parts if pytorch.is_tensor(part)):
            address, size = storage_of(tensor)
            if size and address not in self._alive:
                self._alive[address] = size
                self._events.append(Allocation(size, address, time.time()))
                weakref.finalize(tensor.untyped_storage(), self._freed, address).atexit = False

    def _freed(self, address: int) -> None:
        self._events.append(Allocation(-self._alive.pop(address), address, time.time()))

    def _parameters(self) -> list[Any]:
        return parameters_of(self._names.all_models(), self._names.optimizers())

    def _note_gradients(self) -> None:
        gradients = blocks_of((p.grad for p in self._parameters()), self._gpu)
        self._gradients.append((time.time(), gradients))

    def _at_peak(
        self, in_use: int | None, events: list[Allocation], tracer: ScopeTracer, epoch: float
    ) -> Split:
        lasting = held_by(self._names.all_models(), self._names.optimizers(), self._gpu)
        known = lasting[WEIGHTS] | lasting[STATE]
        if in_use is None:  # on a CPU, operators also return views of what was there before
            events = [event for event in events if event.address not in known]
            in_use = sum(known.values())
        totals = list(
            accumulate((event.size for event in events), initial=in_use - self._own_bytes)
        )
        peak, top = max(zip(totals, count()))
        began, given = self._gradients[0]
        made_later = {event.address for event in events if event.size > 0}
        given = given | {a: n for a, n in lasting[GRADIENTS].items() if a not in made_later}
        alive = {address: Allocation(size, address, began) for address, size in given.items()}
        for event in events[:top]:
            alive.pop(event.address, None)
            alive |= {event.address: event} if event.size > 0 else {}
        # An address is used again and again, so a block is a gradient only if it lives to be seen.
        freed: dict[int, float] = {}
        for event in reversed(events[top:]):
            freed |= {event.address: event.time} if event.size < 0 else {}
        times = [turn.time + epoch for turn in tracer.turns]
        sums = {GRADIENTS: 0, ACTIVATIONS: 0}
        for size, address, made in alive.values():
            scope = tracer.turns[bisect_right(times, made) - 1].scope
            gone = freed.get(address, float("inf"))
            if any(address in seen and made <= at <= gone for at, seen in self._gradients):
                sums[GRADIENTS] += size
            elif scope and scope.part == OUTSIDE and not scope.backward and address not in known:
                is_forward = scope.visit or scope in tracer.differentiated or not tracer.visits
                sums[ACTIVATIONS] += size if is_forward else 0
        named = {name: sum(lasting[name].values()) for name in (WEIGHTS, STATE)} | sums
        return with_remainder(named, peak)


def with_remainder(named: dict[str, int], peak: int) -> Split:
    ordered: Split = {name: named[name] for name in (WEIGHTS, GRADIENTS, STATE, ACTIVATIONS)}
    return ordered | {"other": max(0, peak - sum(named.values())), "peak": peak}


def parameters_of(models: list[Any], optimizers: list[Any]) -> list[Any]:
    own = [parameter for model in models for parameter in model.parameters()]
    return own or [p for each in optimizers for group in each.param_groups for p in group["params"]]


def held_by(models: list[Any], optimizers: list[Any], gpu: int | None) -> dict[str, Blocks]:
    """The memory of the models' weights, of their gradients, and of their optimizers' state."""
    parameters = parameters_of(models, optimizers)
    ids = set(map(id, parameters))
    theirs = [each for each in optimizers if not ids.isdisjoint(map(id, each.state))]
    return {
        WEIGHTS: blocks_of([*parameters, *(b for model in models for b in model.buffers())], gpu),
        GRADIENTS: blocks_of((parameter.grad for parameter in parameters), gpu),
        STATE: blocks_of((tensor for each in theirs for tensor in optimizer_state(each)), gpu),
    }


def blocks_of(tensors: Iterable[Any], gpu: int | None) -> Blocks:
    index = -1 if gpu is None else gpu
    return dict(storage_of(t) for t in tensors if t is not None and t.get_device() == index)
