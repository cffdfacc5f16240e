"""One captured call: making its graph, and replaying that in the call's place."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from truelap.backends import pytorch
from truelap.backends.cuda import graphs
from truelap.backends.pytorch import hookpoints, rerouting
from truelap.features.optimization.graphing.call_values import GivenArguments
from truelap.features.optimization.graphing.graphed_backward import GraphedBackward
from truelap.features.optimization.remedy import Target
from truelap.features.optimization.tensor_results import with_tensors
from truelap.introspect.patching import Function, Patches
from truelap.introspect.snapshot import StateSnapshot

_gradient = operator.attrgetter("grad")


class CapturedCall:
    def __init__(
        self,
        call: Function,
        given: GivenArguments,
        target: Target,
        state: StateSnapshot,
        needs_backward: bool,
    ) -> None:
        """No kernel runs yet. If the capture fails, the program's state is as it was."""
        with pytorch.loaded().inference_mode(False):
            self._inputs = [tensor.clone() for tensor in given.tensors]
        copies = dict(zip(map(id, given.tensors), self._inputs, strict=True))
        args, kwargs = with_tensors(lambda t: copies[id(t)], (given.args, given.kwargs))
        versions = list(map(pytorch.version, self._inputs))
        self._state, self._gradients = state, _GradientsAround(state.leaves())
        learning = target.modules if needs_backward else ()
        try:
            with (
                _rates_as_tensors(state.optimizers, target.device) as self._rates,
                rerouting.stand_ins_for_weights(learning) as stand_ins,
            ):
                with self._gradients.noted():
                    graph, result = graphs.capture(lambda: call(*args, **kwargs), target.device)
                backward = GraphedBackward(graph, result, stand_ins) if needs_backward else None
            if not state.holds():
                raise ValueError("it or its backward pass changes Python state")
        except BaseException:
            state.restore()
            raise
        self._graph, self._result, self._backward = graph, result, backward
        changed = map(operator.ne, map(pytorch.version, self._inputs), versions)
        self._written = [place for place, is_changed in enumerate(changed) if is_changed]

    def is_valid(self) -> bool:
        """Whether a replay would now do what the call does, on arguments of the captured kind."""
        is_busy = self._backward and self._backward.is_due
        return not is_busy and self._gradients.fit() and self._state.holds()

    def __call__(self, tensors: list[Any]) -> Any:
        for own, given in zip(self._inputs, tensors, strict=True):
            own.copy_(given)
        for rate in self._rates:
            group, tensor, value = rate
            if group["lr"] is not value or pytorch.is_tensor(value):
                rate[2] = group["lr"]
                tensor.fill_(group["lr"])
        self._gradients.before_replay()
        self._graph.replay()
        self._gradients.after_replay()
        for place in self._written:
            tensors[place].copy_(self._inputs[place])
        if self._backward:
            return self._backward.attached(self._result)
        return with_tensors(lambda tensor: tensor.detach().clone(), self._result)


class _GradientsAround:
    """Each weight's `.grad` around a captured step, which may discard it, add to it or read it."""

    def __init__(self, weights: list[Any]) -> None:
        self._weights, self._left = weights, list[Any]()
        self._absent: list[Any] = []  # weights that must have no gradient when the call begins
        self._used: list[tuple[Any, Any]] = []  # weights with the gradient that the graph reads

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Around the capture. The gradients that it makes hold nothing, so they are taken back."""
        before, at_first_use = self._read(), list[list[Any]]()

        def note(*_: object) -> None:
            at_first_use.append(self._read())

        hookpoints.never_compile(note, nor_its_callees=True)

        def noting(run: Function) -> Function:
            def hook(*args: Any, **options: Any) -> Any:
                note()
                return run(*args, **options)

            return hook

        try:
            with Patches() as patches:
                patches.wrap(hookpoints.BACKWARD, noting)
                patches.callback(rerouting.step_hooks(note, note))
                yield
            self._left = self._read()
        finally:
            self._write(before)
        if not at_first_use and all(map(operator.is_, before, self._left)):  # as in a forward pass
            self._weights = self._left = before = []
        found = zip(self._weights, before, next(iter(at_first_use), self._left), strict=True)
        for weight, old, at_use in found:
            if old is None:
                self._absent.append(weight)
            elif old is at_use:
                self._used.append((weight, old))

    def fit(self) -> bool:
        has_none = all(weight.grad is None for weight in self._absent)
        return has_none and all(weight.grad is not None for weight, _ in self._used)

    def before_replay(self) -> None:
        for weight, own in self._used:
            if weight.grad is not own:
                own.copy_(weight.grad)

    def after_replay(self) -> None:
        self._write(self._left)

    def _read(self) -> list[Any]:
        return list(map(_gradient, self._weights))

    def _write(self, gradients: list[Any]) -> None:
        for weight, gradient in zip(self._weights, gradients, strict=True):
            if weight.grad is not gradient:
                weight.grad = gradient


@contextmanager
def _rates_as_tensors(optimizers: list[Any], device: Any) -> Iterator[list[list[Any]]]:
    """So that a scheduler can change them between replays.

    Yields, for each parameter group: the group, its tensor, and the value in that tensor.
    """
    torch, groups = pytorch.loaded(), [group for each in optimizers for group in each.param_groups]
    own = [{key: group[key] for key in ("lr", "capturable") if key in group} for group in groups]
    tensors = [torch.zeros((), dtype=torch.float32, device=device) for _ in groups]
    try:
        for group, settings, tensor in zip(groups, own, tensors, strict=True):
            group.update(dict.fromkeys(settings, True), lr=tensor)
        yield [[group, tensor, None] for group, tensor in zip(groups, tensors, strict=True)]
    finally:
        for group, settings in zip(groups, own, strict=True):
            group.update(settings)
