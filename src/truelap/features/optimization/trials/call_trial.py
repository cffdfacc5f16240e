"""Calling one version of a callable, in a process of its own."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import gradients, rerouting
from truelap.core.checks import reject_unstarted
from truelap.core.log import log
from truelap.features.correctness.backward import pass_back_from
from truelap.features.correctness.new_values import GIVEN, HALVED, ROTATED, Refill, changed
from truelap.features.correctness.program_state import Call, Held, ProgramState
from truelap.features.optimization import remedies
from truelap.features.optimization.faster_call import FasterCall, explored, wraps_models
from truelap.features.optimization.model_finder import device_of
from truelap.features.optimization.proof.sketches import Quantity
from truelap.features.optimization.remedy import Survey, Target
from truelap.features.optimization.tensor_results import with_tensors
from truelap.features.optimization.trials import protection
from truelap.features.optimization.trials.first_step import FirstStep, random_state, records_graph
from truelap.features.optimization.trials.forced_tokens import TokenForcer
from truelap.features.optimization.trials.libraries import ImportLog, Libraries, preload
from truelap.features.optimization.trials.observer import Observer, seed_generators
from truelap.features.optimization.trials.orders import Measured, Order
from truelap.features.optimization.variable_names import place_among, reachable
from truelap.introspect.objects import arrays_in, named_parts
from truelap.introspect.patching import Function
from truelap.system import children
from truelap.watching import session

# What is done to the inputs of each checked call. A CUDA graph is captured in the fourth.
_VALUES = (GIVEN, ROTATED, HALVED, GIVEN, Refill(0.5, 2), ROTATED, HALVED, GIVEN)
CHECKED_CALLS = len(_VALUES)
# Calls that start from the given weights, so that they cannot drift apart. Later ones go on from
# the updated weights, which shows a version that has kept a stale copy.
_FROM_GIVEN_WEIGHTS = 6
_CHECKED_ANSWERS = 3  # calls that generate, each of which compares many tokens' logits
_MOMENTS = ("exp_avg", "momentum_buffer")


_Prepared = tuple[Callable[[], Call], ImportLog | None]


def prepare(
    load: Callable[[], Call], folder: str, is_fork: bool, known: Libraries | None
) -> _Prepared:
    """All that a process can do before it gets its order."""
    if session.current:
        session.current.abandon()
    if is_fork:
        protection.detach_open_files()
        rerouting.forget_compiler_threads()
        with open(os.path.join(folder, "output"), "ab") as output:
            for descriptor in (1, 2):
                os.dup2(output.fileno(), descriptor)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    protection.protect(folder, children.mailbox_folder())
    if known:
        preload(known)
    return load, None if is_fork else ImportLog()


def run(prepared: _Prepared, order: Order) -> Measured:
    load, imports = prepared
    fn, args = load()
    seed_generators()
    measured = _CallTrial(fn, args, order).run()
    measured.libraries = imports.libraries() if imports and order.surveys else None
    return measured


class _CallTrial:
    def __init__(self, fn: Function, args: tuple[Any, ...], order: Order) -> None:
        self._fn, self._args, self._order = fn, args, order
        self._observer, self._survey = Observer(order, CHECKED_CALLS), Survey(is_script=False)
        self._forcer = TokenForcer(self._observer)
        self._holders = [*named_parts("", fn), *named_parts("args", args)]
        self._models = {n.lstrip("."): part for n, part in self._holders if pytorch.is_module(part)}
        for name, model in self._models.items():
            self._observer.add_model(name, model)
        loose = (pair for pair in self._holders if gradients.collects_gradient(pair[1]))
        self._observer.add_weights(loose)
        state = ProgramState({"": (fn, args)} if order.checks else {}, keeps_all_that_trains=True)
        self._observer.add_weights(
            (held.name, held.array)
            for held in state.held
            if gradients.collects_gradient(held.array)
        )
        usable = [held for held in state.held if held.is_writable]
        self._learning = [held for held in usable if gradients.collects_gradient(held.array)]
        plain = [held for held in usable if not held.is_weight and held not in self._learning]
        self._inputs: list[Held] = [held for held in plain if held.is_argument] or plain

    def run(self) -> Measured:
        observer, order = self._observer, self._order
        device = device_of(*self._models.values(), *arrays_in(self._args), *arrays_in(self._fn))
        observer.begin(device)
        args = self._prepared(0)
        result, target = self._first_call(args, device)
        chosen = remedies.named(order.remedies)
        fn = FasterCall(self._fn, chosen, target) if chosen else self._fn
        tokens = 0
        while True:
            if observer.is_checking:
                self._note(result, args, target)
            del result  # or it would count towards the next call's memory
            made, tokens = self._forcer.tokens - tokens, self._forcer.tokens
            if observer.end_step(made or 1) or self._has_made_all_calls():
                break
            args = self._prepared(observer.measured.count)
            try:
                result = fn(*args)
            except Exception as error:
                if not (order.surveys and observer.timer and observer.timer.has_a_time):
                    raise
                log("the original cannot be called more often, so no trial will be", error)
                break
        measured = observer.finish(self._survey.generates)
        measured.survey = self._survey
        return measured

    def _has_made_all_calls(self) -> bool:
        timer = self._observer.timer
        return self._observer.measured.count >= self._order.most_calls and bool(
            timer and timer.has_a_time
        )

    def _first_call(self, args: tuple[Any, ...], device: Any) -> tuple[Any, Target]:
        survey, before = self._survey, random_state(device)
        with FirstStep(self._observer, survey) as first:
            for name, model in self._models.items():
                first.name_layers(name or "model", model)
            result, target = explored(self._fn, args, {})
            reject_unstarted(result)
            survey.trains, survey.generates = target.trains, self._forcer.calls > 0
            survey.is_random = before != random_state(device)
            survey.records_graph = records_graph(arrays_in(result))
            given = [array for array in arrays_in(args) if pytorch.is_tensor(array)]
            survey.in_training_mode = not target.modules or any(t.requires_grad for t in given)
            first.note_precisions([] if target.modules else arrays_in((args, self._fn)))
            first.end(target.device, list(target.modules), list(target.optimizers))
        if survey.generates:
            self._observer.checked_steps = _CHECKED_ANSWERS
        known = reachable(self._fn, self._args)
        survey.model_classes = tuple(type(model).__name__ for model in target.modules)
        survey.model_names = tuple(place_among(model, known) for model in target.modules)
        survey.optimizer_names = tuple(place_among(each, known) for each in target.optimizers)
        survey.wraps_models = wraps_models(target)
        return result, target

    def _prepared(self, number: int) -> tuple[Any, ...]:
        """Give the inputs their values for this call, and return its arguments."""
        if not self._observer.is_checking:
            return self._args
        for held in self._learning if number < _FROM_GIVEN_WEIGHTS else ():
            held.write(held.given)
        change = _VALUES[number] if self._order.new_values else GIVEN
        for held in self._inputs:
            held.write(
                changed(
                    held.given,
                    held.dtype,
                    replace(change, nudge=abs(self._order.nudge), seed=int(self._order.nudge < 0)),
                )
            )
        self._observer.note_weights(again=True)
        if number % 2 == 0:
            return self._args
        # At other addresses too, which a graph has not seen.
        own = {id(held.array) for held in self._inputs}
        copies: tuple[Any, ...] = with_tensors(
            lambda t: t.clone() if id(t) in own else t, self._args
        )
        return copies

    def _note(self, result: Any, args: tuple[Any, ...], target: Target) -> None:
        observer, survey = self._observer, self._survey
        observer.note(Quantity.RESULT, "the result", result, is_returned=True)
        adds_backward = survey.records_graph and survey.in_training_mode and not survey.trains
        if adds_backward:
            pass_back_from(result)
        for name, weight in observer.weights.items() if adds_backward or survey.trains else ():
            # A step that ends in `zero_grad` leaves its gradients only in the optimizer's averages.
            moments = (o.state.get(weight, {}).get(k) for o in target.optimizers for k in _MOMENTS)
            gradient = next((each for each in (weight.grad, *moments) if each is not None), None)
            if gradient is not None:
                observer.note(Quantity.GRADIENT, f"the gradient of {name}", gradient)
            weight.grad = None if adds_backward else weight.grad
        for name, holder in (*self._holders, ("this call's args", args)):
            observer.note_state(name.lstrip("."), holder)
