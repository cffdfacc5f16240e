"""A call that replays a CUDA graph where that is sure to do the same, and else runs as it is."""

import threading
import warnings
from collections import Counter, deque
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

from truelap.backends import pytorch
from truelap.backends.cuda import graphs
from truelap.core.errors import first_line
from truelap.core.log import log
from truelap.features.optimization.graphing.call_values import GivenArguments, can_copy_out
from truelap.features.optimization.graphing.captured_call import CapturedCall
from truelap.features.optimization.remedy import Target
from truelap.features.optimization.tensor_results import tensors_in
from truelap.introspect.patching import Function
from truelap.introspect.snapshot import StateSnapshot, host_generators

_WARM_UP = 2  # ordinary calls before a capture: one fills caches, and one must then change nothing
_MOST_GRAPHS = 4  # that are kept, as each holds the memory of a whole call
_MOST_CAPTURES = 8  # tries in all; a program that needs more changes too often to gain
_MOST_KINDS = 1000  # of arguments that are counted, so that the count takes bounded memory
_MOST_STALE = 3  # tries in a row that a change between two calls has spoilt, before a warning


class NoGraphWarning(RuntimeWarning):
    """A call could not be captured, so it runs as it is."""


class GraphedCall:
    # A model may hold its own graphed call, whose counts a snapshot would find in a __dict__.
    __slots__ = ("_call", "_calls", "_graphs", "_in_use", "_ready", "_stale", "_target", "_tries")

    def __init__(self, call: Function, target: Target) -> None:
        self._call, self._target, self._in_use = call, target, threading.Lock()
        self._graphs = deque[tuple[Hashable, CapturedCall]](maxlen=_MOST_GRAPHS)
        self._calls = Counter[Hashable]()  # ordinary ones since the last try, by kind of arguments
        # The state in which a kind of call can be captured, and whether it needs a backward pass.
        self._ready: dict[Hashable, tuple[StateSnapshot, bool]] = {}
        self._tries = self._stale = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if pytorch.is_tracing() or _is_checkpointed() or not self._in_use.acquire(blocking=False):
            return self._call(*args, **kwargs)
        try:
            return self._run(GivenArguments(args, kwargs))
        finally:
            self._in_use.release()

    def _run(self, given: GivenArguments) -> Any:
        if not all(map(self._can_copy, given.tensors)):
            if self._target.given is not None:  # a GAN's critic, say, gets other calls too
                self._give_up("an argument needs a gradient, or is not a dense tensor on the GPU")
            return self._call(*given.args, **given.kwargs)
        kind = given.kind, modes_on(self._target.device)
        valid = (graph for own, graph in self._graphs if own == kind and graph.is_valid())
        if graph := next(valid, None) or self._capture(kind, given):
            return graph(given.tensors)
        if self._tries >= _MOST_CAPTURES or len(self._calls) > _MOST_KINDS:
            return self._call(*given.args, **given.kwargs)
        self._calls[kind] += 1
        return self._warm_up(given) if self._calls[kind] % _WARM_UP else self._rehearse(kind, given)

    def _can_copy(self, tensor: Any) -> bool:
        is_plain = tensor.device == self._target.device and not tensor.requires_grad
        return is_plain and pytorch.memory(tensor) is not None

    def _warm_up(self, given: GivenArguments) -> Any:
        """A backward pass inside a capture needs autograd's nodes to be of the capture's stream."""
        device = self._target.device
        has_streams = self._target.trains and device.type == "cuda"
        with graphs.beside_current_stream(device) if has_streams else nullcontext():
            return self._call(*given.args, **given.kwargs)

    def _rehearse(self, kind: Hashable, given: GivenArguments) -> Any:
        """An ordinary call, which shows whether the next one can be captured."""
        target, self._tries = self._target, self._tries + 1
        state = StateSnapshot([target.given, *target.modules, *target.optimizers, *given.others])
        before = self._on_host(state)
        result = self._warm_up(given)
        if state.blind_spot:
            self._give_up(f"the call can reach {state.blind_spot}, where a change cannot be seen")
        elif not state.holds() or given.have_changed() or before != self._on_host(state):
            self._give_up("the call changes Python state, or draws random numbers on the host")
        elif not can_copy_out(result, given):
            self._give_up("the call returns an object that cannot be copied out of a graph")
        else:
            learns = pytorch.loaded().is_grad_enabled() and not target.trains
            self._ready[kind] = state, learns and any(t.requires_grad for t in tensors_in(result))
        return result

    def _on_host(self, state: StateSnapshot) -> object:
        rates = [float(group["lr"]) for each in state.optimizers for group in each.param_groups]
        return rates, host_generators(with_pytorch=self._target.device.type != "cpu")

    def _capture(self, kind: Hashable, given: GivenArguments) -> CapturedCall | None:
        if not (ready := self._ready.pop(kind, None)):
            return None
        self._stale = 0 if ready[0].holds() else self._stale + 1
        if self._stale == _MOST_STALE:
            self._give_up("Python state that the call can reach changes between any two calls")
        if self._stale:
            return None
        try:
            graph = CapturedCall(self._call, given, self._target, *ready)
        except Exception as error:
            log("capturing the call failed", error)
            self._tries = _MOST_CAPTURES
            self._give_up(f"the call cannot be captured ({first_line(error)})")
            return None
        self._graphs.append((kind, graph))
        return graph

    def _give_up(self, reason: str) -> None:
        warnings.warn(reason, NoGraphWarning, stacklevel=2)


def modes_on(device: Any) -> Hashable:
    """What the calling thread has set that changes the tensors, or the kernels, of a call."""
    torch = pytorch.loaded()
    casts = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    stream = device.type == "cuda" and pytorch.current_stream(device.index)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts, stream


def _is_checkpointed() -> bool:
    """Whether hooks take over what autograd saves, and so expect the usual operators."""
    try:
        with pytorch.loaded().autograd.graph.disable_saved_tensors_hooks("there are hooks"):
            return False
    except RuntimeError:
        return True
