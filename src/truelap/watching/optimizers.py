"""Telling the recorder when an optimizer or a gradient scaler works.

An optimizer names its work for PyTorch's profiler, and that is what is hooked. Its own global hooks
would have Dynamo compile it anew, and are not told when a step raises.
"""

import sys
from threading import get_ident
from types import FrameType
from typing import Any

from truelap.backends import hookpoints
from truelap.watching.hooks import claims, hide_frame, uncompiled
from truelap.watching.journal import OPTIMIZER, OTHER
from truelap.watching.patches import Function, Patches
from truelap.watching.recorder import Recorder
from truelap.watching.timeline import shielded


def install(recorder: Recorder, patches: Patches) -> None:
    regions = _Regions(recorder)
    hookpoints.never_compile(_Closure.__call__, nor_its_callees=False)
    hookpoints.never_compile(_Regions._wrap_closure, nor_its_callees=True)
    patches.wrap(hookpoints.REGION_ENTER, uncompiled(regions.entering, recorder))
    patches.wrap(hookpoints.REGION_EXIT, uncompiled(regions.leaving, recorder))
    for path in hookpoints.SCALER:
        patches.wrap(path, uncompiled(_scaler, recorder))


class _Regions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.fail = recorder, recorder.fail
        self._open: dict[int, tuple[int | None, Any]] = {}

    def entering(self, recorder: Recorder, enter: Function) -> Function:
        def hook(region: Any) -> Any:
            if str(getattr(region, "name", "")).startswith(hookpoints.OPTIMIZER_REGIONS):
                self._begin(region, sys._getframe(1))
            return enter(region)

        return hook

    def leaving(self, recorder: Recorder, leave: Function) -> Function:
        def hook(region: Any, *error: Any) -> Any:
            result = leave(region, *error)
            if id(region) in self._open:
                self._end(*self._open.pop(id(region)))
            return result

        return hook

    @shielded
    def _begin(self, region: Any, frame: FrameType) -> None:
        recorder, steps = self._recorder, region.name.startswith(hookpoints.STEP_REGION)
        if recorder.thread != get_ident() and not (steps and claims(recorder, trains=True)):
            return
        if not steps:
            outer = recorder.switch(OPTIMIZER) if recorder.phase == OTHER else None
            self._open[id(region)] = outer, None
            return
        optimizer, has_closure = hookpoints.optimizer_call(frame)
        outer = recorder.begin_update(frame, optimizer, has_closure)
        wraps = has_closure and outer is not None
        hook = optimizer.register_step_pre_hook(self._wrap_closure) if wraps else None
        self._open[id(region)] = outer, hook

    def _wrap_closure(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if isinstance(closure, _Closure) or not callable(closure):
            return None
        inside = _Closure(self._recorder, closure)
        if len(args) > 1:
            return (args[0], inside, *args[2:]), kwargs
        return args, {**kwargs, "closure": inside}

    @shielded
    def _end(self, outer: int | None, hook: Any) -> None:
        if hook:
            hook.remove()
        if outer is not None:
            self._recorder.switch(outer)


class _Closure:
    """What an optimizer's closure does, which in Lightning is the whole step, is not its own."""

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
            hide_frame(error)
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
