"""Telling the recorder when the program communicates with other ranks."""

import sys
import time
from threading import get_ident
from typing import Any

from truelap.backends.pytorch import hookpoints
from truelap.introspect.patching import Function, Patches
from truelap.watching.hooks.training_loop import before_reraise, uncompiled
from truelap.watching.journal import COMMUNICATION, DATA
from truelap.watching.recorder import Recorder


def install(recorder: Recorder, patches: Patches) -> None:
    for path in (*hookpoints.COLLECTIVES, *hookpoints.COLLECTIVE_WAITS):
        patches.wrap(path, uncompiled(_communicating, recorder))
    for path in hookpoints.POINT_TO_POINT:
        patches.wrap(path, uncompiled(_point_to_point, recorder))
    patches.wrap(hookpoints.GROUP_SET_UP, uncompiled(_setting_up, recorder))


def _communicating(recorder: Recorder, method: Function) -> Function:
    compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def hook(*args: Any, **kwargs: Any) -> Any:
        if compiling() or recorder.thread != get_ident() or recorder.phase in (COMMUNICATION, DATA):
            return method(*args, **kwargs)
        outer = recorder.begin_communication()
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            before_reraise(recorder, error)
            raise
        finally:
            if outer is not None:
                recorder.switch(outer)

    return hook


def _point_to_point(recorder: Recorder, method: Function) -> Function:
    timed = _communicating(recorder, method)

    def hook(*args: Any, **kwargs: Any) -> Any:
        recorder.may_wait = False
        return timed(*args, **kwargs)

    return hook


def _setting_up(recorder: Recorder, set_up: Function) -> Function:
    def hook(*args: Any, **kwargs: Any) -> Any:
        began, recorder.joining = time.monotonic(), True
        try:
            result = set_up(*args, **kwargs)
        except BaseException as error:
            before_reraise(recorder, error)
            raise
        recorder.note_group(time.monotonic() - began)
        return result

    return hook
