"""Telling the recorder when an optimizer or a gradient scaler works.

The hooks are on the `record_function` regions that an optimizer opens for PyTorch's profiler. Its
global step hooks would make Dynamo recompile it, and are not called when a step raises.
"""

import sys
from threading import get_ident
from types import FrameType
from typing import Any

from truelap.backends.pytorch import hookpoints
from truelap.introspect.patching import Function, Patches
from truelap.watching.hooks.training_loop import (
    before_reraise,
    calling_frame,
    claim_thread,
    uncompiled,
)
from truelap.watching.journal import DATA, OPTIMIZER, OTHER
from truelap.watching.recorder import Recorder
from truelap.watching.step_clock import fail_safe
from truelap.watching.steps import Step

_CLOSURE_CHECKS = 8  # steps in a row without a closure, after which the slow look for one stops


def install(recorder: Recorder, patches: Patches) -> None:
    regions = _Regions(recorder)
    hookpoints.never_compile(_Closure.__call__, nor_its_callees=False)
    hookpoints.never_compile(_Regions._wrap_closure, nor_its_callees=True)
    hookpoints.never_compile(Step.note_update, nor_its_callees=True)
    patches.wrap(hookpoints.REGION_ENTER, uncompiled(regions.entering, recorder))
    patches.wrap(hookpoints.REGION_EXIT, uncompiled(regions.leaving, recorder))
    for path in hookpoints.SCALER:
        patches.wrap(path, uncompiled(_scaler, recorder))


class _Regions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.fail = recorder, recorder.fail
        self._outer: dict[Any, int] = {}  # the phase to go back to, for each open region
        self._hooks: dict[Any, Any] = {}
        self._known: dict[str, bool] = {}  # regions with nothing to find out, and if they update
        self._plain_steps: dict[str, int] = {}  # steps in a row with no closure, by region name

    def entering(self, recorder: Recorder, enter: Function) -> Function:
        outer, known = self._outer, self._known

        def hook(region: Any) -> Any:
            if recorder.phase == DATA:
                return enter(region)
            name = region.name
            updates = known.get(name) if type(name) is str else None
            in_loop = recorder.phase == OTHER and recorder.thread == get_ident()
            if updates and in_loop and recorder.step.backward:
                outer[region] = recorder.switch(OPTIMIZER)
                recorder.step.note_update()
            elif updates is False and in_loop:
                outer[region] = recorder.switch(OPTIMIZER)
            elif type(name) is str and name.startswith(hookpoints.STEP_REGION):
                self._begin_step(region, calling_frame())
            elif type(name) is str and name.startswith(hookpoints.OPTIMIZER_REGIONS) and in_loop:
                outer[region], known[name] = recorder.switch(OPTIMIZER), False
            return enter(region)

        return hook

    def leaving(self, recorder: Recorder, leave: Function) -> Function:
        outer, hooks = self._outer, self._hooks

        def hook(region: Any, kind: Any, error: Any, traceback: Any) -> Any:
            result = leave(region, kind, error, traceback)
            if region in outer:
                recorder.switch(outer.pop(region))
                if hooks and region in hooks:
                    hooks.pop(region).remove()
            return result

        return hook

    @fail_safe
    def _begin_step(self, region: Any, frame: FrameType) -> None:
        recorder, plain = self._recorder, self._plain_steps.get(region.name, 0)
        if recorder.thread != get_ident() and not claim_thread(recorder, trains=True):
            return
        optimizer, has_closure = None, False
        if plain < _CLOSURE_CHECKS or not recorder.step.backward:  # `f_locals` is slow to read
            optimizer, closure = hookpoints.optimizer_call(frame)
            has_closure = callable(closure)
            self._plain_steps[region.name] = 0 if has_closure else plain + 1
            if self._plain_steps[region.name] >= _CLOSURE_CHECKS:
                self._known[region.name] = True
            else:
                self._known.pop(region.name, None)
        if (outer := recorder.begin_update(frame, optimizer, has_closure)) is not None:
            self._outer[region] = outer
            if has_closure and optimizer:
                self._hooks[region] = optimizer.register_step_pre_hook(self._wrap_closure)

    def _wrap_closure(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if isinstance(closure, _Closure) or not callable(closure):
            return None
        inside = _Closure(self._recorder, closure)
        if len(args) > 1:
            return (args[0], inside, *args[2:]), kwargs
        return args, {**kwargs, "closure": inside}


class _Closure:
    """Runs an optimizer's closure outside the optimizer phase. In Lightning it is a whole step."""

    def __init__(self, recorder: Recorder, closure: Function) -> None:
        self.__wrapped__, self._recorder = closure, recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        outer = recorder.switch(OTHER)
        recorder.closures += 1
        try:
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            before_reraise(recorder, error)
            raise
        finally:
            recorder.closures -= 1
            recorder.switch(OTHER if outer is None else outer)


def _scaler(recorder: Recorder, method: Function) -> Function:
    compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def hook(*args: Any, **kwargs: Any) -> Any:
        if compiling() or recorder.phase != OTHER or recorder.thread != get_ident():
            return method(*args, **kwargs)
        recorder.switch(OPTIMIZER)
        try:
            return method(*args, **kwargs)
        finally:
            recorder.switch(OTHER)

    return hook
