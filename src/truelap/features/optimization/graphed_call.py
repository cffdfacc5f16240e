"""A call that replays a CUDA graph where that is sure to do the same, and else runs as it is."""

import operator
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from truelap.backends import pytorch
from truelap.backends.cuda import graphs
from truelap.backends.pytorch import gradients, rerouting
from truelap.core.errors import first_line
from truelap.core.log import log
from truelap.features.optimization.graphed_backward import GraphedBackward
from truelap.features.optimization.remedy import Target
from truelap.features.optimization.tensor_results import tensors_in, with_tensors
from truelap.introspect import objects
from truelap.introspect.patching import Function
from truelap.introspect.snapshot import StateSnapshot, host_generators

_WARM_UP = 2  # ordinary calls before a capture: one fills caches, and one must then change nothing
_MOST_GRAPHS = 4  # that are kept, as each holds the memory of a whole call
_MOST_CAPTURES = 8  # tries in all; a program that needs more changes too often to gain
_MOST_KINDS = 1000  # of arguments that are counted, so that the count takes bounded memory
_ANY = object()
_gradient = operator.attrgetter("grad")

_CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


class NoGraphWarning(RuntimeWarning):
    """A call could not be captured, so it runs as it is."""


@dataclass
class _Graph:
    kind: Hashable  # of the arguments
    state: StateSnapshot
    replay: Callable[[], None]
    inputs: list[Any]
    written: list[int]  # which of the inputs the call changes in place
    result: Any
    rates: list[list[Any]]  # for each parameter group: it, its tensor, and the value in that
    weights: list[Any]
    gradients_needed: list[Any]  # each weight's `.grad` before the call, unless it is discarded
    gradients_left: list[Any]
    backward: GraphedBackward | None  # if the result needs gradients

    def stands_for(self, kind: Hashable) -> bool:
        pairs = zip(self.gradients_needed, map(_gradient, self.weights), strict=True)
        fits = kind == self.kind and all(need is _ANY or need is found for need, found in pairs)
        return fits and not (self.backward and self.backward.is_due) and self.state.holds()

    def __call__(self, tensors: list[Any]) -> Any:
        for own, given in zip(self.inputs, tensors, strict=True):
            own.copy_(given)
        for rate in self.rates:
            group, tensor, value = rate
            if group["lr"] is not value or pytorch.is_tensor(value):
                rate[2] = group["lr"]
                tensor.fill_(group["lr"])
        self.replay()
        for place in self.written:
            tensors[place].copy_(self.inputs[place])
        for weight, gradient in zip(self.weights, self.gradients_left, strict=True):
            if weight.grad is not gradient:
                weight.grad = gradient
        if self.backward:
            return self.backward.attached(self.result)
        return with_tensors(lambda tensor: tensor.detach().clone(), self.result)


class GraphedCall:
    def __init__(self, call: Function, target: Target) -> None:
        self._call, self._target = call, target
        self._graphs = deque[_Graph](maxlen=_MOST_GRAPHS)
        self._calls = Counter[Hashable]()  # ordinary ones since the last try, by kind of arguments
        # The state in which a kind of call can be captured, and whether it needs a backward pass.
        self._ready: dict[Hashable, tuple[StateSnapshot, bool]] = {}
        self._tries = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        others: list[Any] = []
        arguments = args, kwargs
        kind = _kind_of(arguments, tensors, others), _modes(self._target.device)
        if not all(map(self._can_copy, tensors)):
            if self._target.given is not None:  # a GAN's critic, say, gets other calls too
                self._give_up("an argument needs a gradient, or is not a dense tensor on the GPU")
            return self._call(*args, **kwargs)
        if _has_hooks_on_saved_tensors():  # as inside a checkpoint, which counts what is saved
            return self._call(*args, **kwargs)
        if graph := next((each for each in self._graphs if each.stands_for(kind)), None):
            return graph(tensors)
        ready = self._ready.pop(kind, None)
        if ready and ready[0].holds() and (graph := self._capture(kind, *ready, arguments)):
            self._graphs.append(graph)
            return graph(tensors)
        if self._tries >= _MOST_CAPTURES or len(self._calls) > _MOST_KINDS:
            return self._call(*args, **kwargs)
        return self._warm_up(kind, arguments, others)

    def _can_copy(self, tensor: Any) -> bool:
        is_plain = tensor.device == self._target.device and not tensor.requires_grad
        return is_plain and pytorch.memory(tensor) is not None

    def _ordinary_call(self, arguments: _CallArguments) -> Any:
        """A backward pass inside a capture needs autograd's nodes to be of the capture's stream."""
        target, (args, kwargs) = self._target, arguments
        with graphs.beside_current_stream(target.device) if target.trains else nullcontext():
            return self._call(*args, **kwargs)

    def _warm_up(self, kind: Hashable, arguments: _CallArguments, others: list[Any]) -> Any:
        target = self._target
        self._calls[kind] += 1
        if self._calls[kind] % _WARM_UP:
            return self._ordinary_call(arguments)
        self._tries += 1
        state = StateSnapshot([target.given, *target.modules, *target.optimizers, *others])
        before = self._on_host()
        result = self._ordinary_call(arguments)
        if not state.is_whole:
            self._give_up("the call can reach too many Python objects to watch them for changes")
        elif not state.holds() or before != self._on_host():
            self._give_up("the call changes Python state, or draws random numbers on the host")
        elif not _can_copy_out(result, others):
            self._give_up("the call returns an object that cannot be copied out of a graph")
        else:
            needs_backward = any(map(gradients.is_in_graph, tensors_in(result)))
            self._ready[kind] = state, needs_backward and not target.trains
        return result

    def _on_host(self) -> object:
        rates = [float(group["lr"]) for group in self._groups()]
        return rates, host_generators(with_pytorch=self._target.device.type != "cpu")

    def _groups(self) -> list[Any]:
        return [group for each in self._target.optimizers for group in each.param_groups]

    def _capture(
        self, kind: Hashable, state: StateSnapshot, needs_backward: bool, arguments: _CallArguments
    ) -> _Graph | None:
        with pytorch.loaded().inference_mode(False):
            copies = {id(tensor): tensor.clone() for tensor in _tensors_among(arguments)}
        args, kwargs = with_tensors(lambda tensor: copies.get(id(tensor), tensor), arguments)
        inputs, weights = list(copies.values()), state.leaves() if self._target.trains else []
        versions, before = list(map(pytorch.version, inputs)), list(map(_gradient, weights))
        learning = self._target.modules if needs_backward else ()
        try:
            with (
                self._rates_as_tensors() as rates,
                rerouting.stand_ins_for_weights(learning) as stand_ins,
            ):
                graph, result = graphs.capture(
                    lambda: self._call(*args, **kwargs), self._target.device
                )
                backward = GraphedBackward(graph, result, stand_ins) if needs_backward else None
            left = list(map(_gradient, weights))
        except Exception as error:
            log("capturing the call failed", error)
            self._tries = _MOST_CAPTURES
            self._give_up(f"the call cannot be captured ({first_line(error)})")
            return None
        finally:  # no kernel has run, so the gradients that the capture made hold nothing yet
            for weight, gradient in zip(weights, before, strict=True):
                weight.grad = gradient
        if any(old is not None and new is None for old, new in zip(before, left, strict=True)):
            return None  # it may have added to them; the next call starts without any
        needed = [
            old if old is None or old is new else _ANY
            for old, new in zip(before, left, strict=True)
        ]
        written = [i for i, each in enumerate(inputs) if pytorch.version(each) != versions[i]]
        of_weights = weights, needed, left, backward
        return _Graph(kind, state, graph.replay, inputs, written, result, rates, *of_weights)

    @contextmanager
    def _rates_as_tensors(self) -> Iterator[list[list[Any]]]:
        """So that a scheduler can change them between replays."""
        torch, groups = pytorch.loaded(), self._groups()
        own = [{key: g[key] for key in ("lr", "capturable") if key in g} for g in groups]
        tensors = [torch.zeros((), dtype=torch.float32, device=self._target.device) for _ in groups]
        try:
            for group, settings, tensor in zip(groups, own, tensors, strict=True):
                group.update(dict.fromkeys(settings, True), lr=tensor)
            yield [[group, tensor, None] for group, tensor in zip(groups, tensors, strict=True)]
        finally:
            for group, settings in zip(groups, own, strict=True):
                group.update(settings)

    def _give_up(self, reason: str) -> None:
        warnings.warn(reason, NoGraphWarning, stacklevel=2)


def _modes(device: Any) -> Hashable:
    torch = pytorch.loaded()
    casts = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts


def _has_hooks_on_saved_tensors() -> bool:
    try:
        with pytorch.loaded().autograd.graph.disable_saved_tensors_hooks("there are hooks"):
            return False
    except RuntimeError:
        return True


def _can_copy_out(result: Any, arguments: list[Any]) -> bool:
    """Whether a result holds only tensors, plain values, and objects that the call was given."""
    if objects.is_data(result):
        return all(_can_copy_out(p, arguments) for _, p in objects.parts(result, objects.is_record))
    is_given = any(result is argument for argument in arguments)
    return is_given or pytorch.is_tensor(result) or type(result) in objects.PLAIN


def _tensors_among(arguments: _CallArguments) -> list[Any]:
    _kind_of(arguments, tensors := list[Any](), [])
    return tensors


def _kind_of(value: Any, tensors: list[Any], others: list[Any]) -> Hashable:
    """All about an argument but its tensors' values. Those tensors are added to the list, once."""
    if pytorch.is_tensor(value):
        place = next((i for i, known in enumerate(tensors) if known is value), len(tensors))
        tensors[place : place + 1] = [value]
        return place, value.dtype, pytorch.memory(value) and (value.shape, value.stride())
    if type(value) in objects.PLAIN:
        return type(value).__name__, value
    if objects.is_data(value):
        held = objects.parts(value, objects.is_record)
        return type(value), *((key, _kind_of(part, tensors, others)) for key, part in held)
    others.append(value)
    return id(value)
