"""Following an unchanged script's steps, in its own process, and ending it after enough of them.

| The script has | A step ends |
| --- | --- |
| An optimizer | When the first one that stepped has stepped again |
| None, and calls `generate` | With each token |
| Neither | When it is about to call a model again |
"""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints, landmarks, rerouting
from truelap.features.optimization import remedies
from truelap.features.optimization.model_finder import device_of
from truelap.features.optimization.proof.sketches import Quantity
from truelap.features.optimization.remedy import Survey
from truelap.features.optimization.treatment import treat_process
from truelap.features.optimization.trials.first_step import FirstStep, random_state, records_graph
from truelap.features.optimization.trials.forced_tokens import TokenForcer
from truelap.features.optimization.trials.libraries import ImportLog
from truelap.features.optimization.trials.observer import Observer
from truelap.features.optimization.trials.orders import Measured, Order
from truelap.features.optimization.variable_names import spelled, users_variables
from truelap.introspect.objects import arrays_in
from truelap.introspect.patching import Function
from truelap.introspect.snapshot import StateSnapshot

CHECKED_STEPS = 5  # CUDA graphs replay from the third or fourth on
_CHECKED_TOKENS = 16  # enough for a cache's faults to show, and few enough for a short answer


class ScriptTrial:
    def __init__(
        self, order: Order, report: Callable[[Measured], None], imports: ImportLog | None
    ) -> None:
        self._order, self._imports = order, imports
        self._report, self._survey, self._torch = report, Survey(is_script=True), pytorch.loaded()
        self._observer = Observer(self._order, CHECKED_STEPS)
        self._models: dict[str, Any] = {}
        self._optimizers: list[Any] = []
        self._called: set[str] = set()  # the models, in this step
        self._datasets: list[tuple[StateSnapshot, object]] = []  # as they were before loading
        self._first: FirstStep | None = None
        self._device: Any = None
        self._backlog = self._backward_depth = self._step_depth = 0
        self._forcer = TokenForcer(self._observer, self._after_token)
        for hook in (
            self._before_update,
            self._after_update,
            self._before_model,
            self._after_model,
        ):
            hookpoints.never_compile(hook, nor_its_callees=True)
        chosen = remedies.named(self._order.remedies)
        patches = treat_process(chosen, self._order.models, self._adopt)
        patches.wrap(hookpoints.BACKWARD, self._observing_backward)
        patches.wrap(hookpoints.LOADER_START, self._observing_loader)
        rerouting.step_hooks(self._before_update, self._after_update)
        self._patches = patches
        atexit.register(self._finish)

    def _begin(self, device: Any) -> None:
        if self._device is None:
            self._device = device
            self._first = FirstStep(self._observer, self._survey)
            self._observer.begin(device)

    def _adopt(self, model: Any, call: Function) -> Function:
        self._begin(device_of(model))
        name = kind = type(landmarks.unwrapped(model)).__name__
        while name in self._models:
            name += "'"
        self._models[name] = model
        self._observer.add_model(name, model)
        self._observer.note_weights()
        if self._first and not self._observer.measured.count:
            self._first.name_layers(name, model)
        if self._order.surveys and self._observer.is_checking:
            self._survey.model_classes += tuple(dict.fromkeys((type(model).__name__, kind)))
            self._survey.model_names += (spelled(model, users_variables(sys._getframe())),)

        def observed(*args: Any, **kwargs: Any) -> Any:
            if self._forcer.is_running:
                return call(*args, **kwargs)
            state = self._before_model(name, args, kwargs)
            result = call(*args, **kwargs)
            self._after_model(name, result, state)
            return result

        hookpoints.never_compile(observed, nor_its_callees=False)
        return observed

    def _before_model(self, name: str, args: tuple[Any, ...], kwargs: Any) -> bytes | None:
        if name in self._called and not self._trains_by_optimizer():
            self._end_step()
        self._called.add(name)
        if not self._observer.is_checking:
            return None
        for place, value in (*enumerate(args, 1), *kwargs.items()):
            self._observer.note(Quantity.BATCH, f"argument {place} of {name}", value)
        return random_state(self._device)

    def _after_model(self, name: str, result: Any, state: bytes | None) -> None:
        if state is not None:
            self._observer.note(Quantity.RESULT, f"the output of {name}", result)
            self._survey.is_random |= state != random_state(self._device)
            self._survey.records_graph |= records_graph(arrays_in(result))

    def _trains_by_optimizer(self) -> bool:
        return bool(self._optimizers) or hookpoints.has_optimizer()

    def _after_token(self) -> None:
        if not self._trains_by_optimizer() and self._device is not None:
            self._survey.generates, self._observer.checked_steps = True, _CHECKED_TOKENS
            self._end_step()

    def _observing_backward(self, run: Function) -> Function:
        def hook(roots: Any, *args: Any, **options: Any) -> Any:
            is_own = not self._backward_depth and hookpoints.accumulates_gradients(options)
            self._backward_depth += 1  # a checkpointed block runs a backward pass of its own
            try:
                result = run(roots, *args, **options)
            finally:
                self._backward_depth -= 1
            self._survey.trains |= is_own
            if is_own and self._observer.is_checking:
                self._observer.note(Quantity.RESULT, "the loss", roots[0])
                for name, weight in self._observer.weights.items():
                    if weight.grad is not None:
                        self._observer.note(
                            Quantity.GRADIENT, f"the gradient of {name}", weight.grad
                        )
            return result

        hookpoints.never_compile(hook, nor_its_callees=True)
        return hook

    def _observing_loader(self, start: Function) -> Function:
        def hook(loader: Any) -> Any:
            self._backlog = max(self._backlog, loader.num_workers * (loader.prefetch_factor or 0))
            if not isinstance(loader.dataset, self._torch.utils.data.IterableDataset):
                self._survey.loader_workers = loader.num_workers
                self._survey.pins_memory = loader.pin_memory
            if self._order.surveys and self._observer.is_checking:
                state = StateSnapshot([loader.dataset, loader.collate_fn])
                self._datasets.append((state, state.contents()))
            return start(loader)

        return hook

    def _before_update(self, optimizer: Any, *_: object) -> None:
        self._step_depth += 1  # a subclass's step may call its parent's
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            if self._order.surveys:
                self._survey.optimizer_names += (
                    spelled(optimizer, users_variables(sys._getframe())),
                )

    def _after_update(self, optimizer: Any, *_: object) -> None:
        self._step_depth -= 1
        if self._observer.is_checking or self._device is None:
            # Those that are in no model. In Lightning the model is first called inside the step.
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            place = f"optimizer {self._optimizers.index(optimizer) + 1}"
            self._begin(device_of(*weights))
            self._observer.add_weights((f"weight {n} of {place}", w) for n, w in enumerate(weights))
        if optimizer is self._optimizers[0] and not self._step_depth:
            self._end_step()

    def _end_step(self) -> None:
        observer = self._observer
        assert self._first
        assert observer.timer
        if not observer.measured.count:
            self._first.end(self._device, list(self._models.values()), self._optimizers)
        for name, model in self._models.items() if observer.is_checking else ():
            observer.note_state(name, model)
        while self._datasets and observer.measured.count + 1 >= observer.checked_steps:
            state, contents = self._datasets.pop()
            self._survey.dataset_has_state |= not state.holds() or state.contents() != contents
        self._called.clear()
        observer.timer.backlog = self._backlog
        # Whole answers have their prompt's time in them, which tokens alone would leave out.
        if observer.end_step(may_stop=not self._survey.generates or self._forcer.calls >= 2):
            self._finish()
            if not self._observer.rank:
                os._exit(0)  # an exception would run the script's own clean-up, which saves things

    def _finish(self) -> None:
        if self._first and not self._observer.rank:
            self._first.note_optimizers(self._optimizers)
            measured = self._observer.finish(self._survey.generates)
            measured.survey = self._survey
            if self._imports and self._order.surveys and not pytorch.rank_and_size():
                measured.libraries = self._imports.libraries()
            self._report(measured)
