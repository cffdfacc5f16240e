"""Applying remedies to one callable, for the length of each call."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints, rerouting
from truelap.backends.pytorch.rerouting import ROUTE
from truelap.features.optimization import remedies as catalogue
from truelap.features.optimization.model_finder import ModelFinder, device_of
from truelap.features.optimization.remedy import Remedy, Target
from truelap.features.optimization.tensor_results import with_tensors
from truelap.features.optimization.treatment import wrapped
from truelap.introspect.objects import arrays_in
from truelap.introspect.patching import Function, Patches


def explored(fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Target]:
    """Make a call as it is written. Returns its result, and the models and optimizers it used."""
    models, optimizers, backward_passes = dict[int, Any](), dict[int, Any](), list[bool]()

    def note_model(model: Any, call: Function) -> None:
        models[id(model)] = model

    def note_optimizer(optimizer: Any, *_: object) -> None:
        optimizers[id(optimizer)] = optimizer

    def noting_backward(run: Function) -> Function:
        def hook(*given: Any, **options: Any) -> Any:
            backward_passes.append(hookpoints.accumulates_gradients(options))
            return run(*given, **options)

        hookpoints.never_compile(hook, nor_its_callees=False)
        return hook

    hookpoints.never_compile(note_optimizer, nor_its_callees=True)
    with Patches() as patches:
        ModelFinder(note_model, patches, undoes_routes=True)
        patches.callback(rerouting.step_hooks(note_optimizer, note_optimizer))
        patches.wrap(hookpoints.BACKWARD, noting_backward)
        result = fn(*args, **kwargs)
    device = device_of(*models.values(), *arrays_in((args, kwargs, result)), *arrays_in(fn))
    used = tuple(models.values()), device, any(backward_passes), tuple(optimizers.values())
    return result, Target(*used, fn)


def wraps_models(target: Target) -> bool:
    """Whether remedies go around each model, so as to leave a loss and a backward pass outside."""
    return target.trains and bool(target.modules)


class FasterCall:
    """`fn` with remedies. It shares the weights of `fn`, and has its attributes.

    The first call runs as written, to find the models and optimizers that `fn` uses.
    """

    def __init__(self, fn: Function, remedies: Sequence[Remedy], known: Target | None = None):
        self.__wrapped__, self._remedies = fn, remedies
        self._settings = [remedy.setting() for remedy in remedies if remedy.setting]
        self._target = known
        self._faster: Function | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__name__":
            raise AttributeError(name)
        found = getattr(self.__wrapped__, name)
        return partial(self._call_method, found) if isinstance(found, MethodType) else found

    def _call_method(self, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        """So that `faster = faster.eval()` keeps the remedies."""
        result = method(*args, **kwargs)
        if (
            self._target
            and self._target.modules
            and device_of(*self._target.modules) != self._target.device
        ):
            self._target = self._faster = None
        return self if result is self.__wrapped__ else result

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return f"<{self.__wrapped__!r} with {', '.join(each.name for each in self._remedies)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy finds its own models, or it would run the original's."""
        return _from_names, (self.__wrapped__, [each.name for each in self._remedies])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._target is None:
            result, self._target = explored(self.__wrapped__, args, kwargs)
            return self._without_spent_graph(result)
        if self._faster is None:
            self._faster = self._built(self._target)
        return self._faster(*args, **kwargs)

    def _without_spent_graph(self, result: Any) -> Any:
        """A loss that the caller keeps would tie the next backward pass to this call's stream."""
        may_capture = any(each.wraps_step for each in self._remedies)
        is_spent = may_capture and self._target and self._target.trains
        return with_tensors(pytorch.loaded().detach, result) if is_spent else result

    def _built(self, target: Target) -> Function:
        fn, remedies, routes = self.__wrapped__, self._remedies, []
        if wraps_models(target):
            for model in target.modules:
                own = Target((model,), device_of(model), trains=True)
                routes.append((vars(model), wrapped(rerouting.plain_call(model), remedies, own)))
        else:
            fn = wrapped(fn, remedies, target)

        def call(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as undo:
                for setting in self._settings:
                    undo.enter_context(setting())
                for attributes, route in routes:
                    if attributes.setdefault(ROUTE, route) is route:
                        undo.callback(attributes.pop, ROUTE, None)
                return self._without_spent_graph(fn(*args, **kwargs))

        around = next((each.wrap for each in remedies if each.wraps_step), None)
        return around(call, target) if around else call


def _from_names(fn: Function, names: Sequence[str]) -> FasterCall:
    return FasterCall(fn, catalogue.named(names))
