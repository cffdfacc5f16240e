"""Applying remedies to a whole process, as for an unchanged script."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from truelap.backends.pytorch import rerouting
from truelap.features.optimization.model_finder import Adopt, ModelFinder, device_of
from truelap.features.optimization.remedy import Remedy, Target
from truelap.introspect.patching import Function, Patches


def wrapped(call: Function, remedies: Sequence[Remedy], target: Target) -> Function:
    for remedy in remedies:
        if remedy.wrap and not remedy.wraps_step:
            call = remedy.wrap(call, target)
    return call


def treat_process(
    remedies: Sequence[Remedy], classes: Collection[str] | None, around: Adopt | None = None
) -> Patches:
    """Apply remedies until the result is closed.

    Only models of these `classes` are wrapped, or all if it is None. `around` wraps every model.
    """
    patches = Patches()
    settings = [
        (each.is_flag, each.setting(classes) if each.picks_models else each.setting())
        for each in remedies
        if each.setting
    ]
    # A script sets its own flags at its top, so these are set once it has begun to work.
    flags: list[Callable[[], Any]] = [setting for is_flag, setting in settings if is_flag]
    for setting in (setting for is_flag, setting in settings if not is_flag):
        patches.enter_context(setting())

    def set_flags(*_: object) -> None:
        while flags:
            patches.enter_context(flags.pop(0)())

    def adopt(model: Any, call: Function) -> Function | None:
        set_flags()
        if classes is None or type(model).__name__ in classes:
            call = wrapped(call, remedies, Target((model,), device_of(model)))
        return around(model, call) if around else call

    ModelFinder(adopt, patches)
    if flags:
        patches.callback(rerouting.step_hooks(set_flags, set_flags))
    return patches
