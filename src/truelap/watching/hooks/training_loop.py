"""Telling the recorder when PyTorch fetches, copies, or runs a backward pass or a CUDA graph.

Dynamo traces through these hooks, so each first asks whether it is being compiled.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any

from truelap.backends.cuda.cupti_session import SESSION
from truelap.backends.pytorch import has_accelerator, hookpoints
from truelap.backends.pytorch.hookpoints import never_compile
from truelap.introspect.patching import Function, Patches
from truelap.watching.hooks import loader_stages
from truelap.watching.journal import DATA, OTHER, TRANSFER
from truelap.watching.recorder import Recorder

_COPYING = ("to", "cuda", "cpu", "copy_", "pin_memory")
_fetching = threading.local()


def install(recorder: Recorder, patches: Patches) -> None:
    torch = sys.modules["torch"]
    for helper in (calling_frame, claim_thread, before_reraise):
        never_compile(helper, nor_its_callees=True)
    # All `@fail_safe` methods share one code object, so `claim` stands for them all.
    for name in (
        "claim",
        "switch",
        *(n for n in dir(Recorder) if n.startswith(("begin_", "end_"))),
    ):
        never_compile(getattr(Recorder, name), nor_its_callees=True)
    wanted: dict[str, Callable[[Recorder, Function], Function]] = {
        hookpoints.BACKWARD: _backward,
        hookpoints.LOADER_START: _loader_start,
        hookpoints.LOADER_NEXT: _loader_next,
        hookpoints.CAPTURE: _capture,
        hookpoints.REPLAY: _replay,
        hookpoints.PROFILER_START: _profiler_start,
    }
    for path, hook in wanted.items():
        if not patches.wrap(path, uncompiled(hook, recorder)):
            recorder.journal.facts.missing_hooks += (path.partition(":")[2],)
    for name in _COPYING if has_accelerator() else ():
        patches.attribute(torch.Tensor, name, _Copying(recorder, getattr(torch.Tensor, name)))
    loader_stages.install(patches, recorder.add_stages)


def uncompiled(
    hook: Callable[[Recorder, Function], Function], recorder: Recorder
) -> Callable[[Function], Function]:
    """Bind a hook to the recorder for `Patches.wrap`, and keep Dynamo from compiling it."""

    def make(original: Function) -> Function:
        never_compile(made := hook(recorder, original), nor_its_callees=False)
        return made

    return make


def before_reraise(recorder: Recorder, error: BaseException) -> None:
    """Drop the hook's frame from the traceback, and note a lost peer. Call in its `except`."""
    if recorder.joining and isinstance(error, RuntimeError):
        recorder.note_error(error)
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next


def calling_frame() -> FrameType:
    """The caller of a hook that can run inside compiled code.

    Asking for a frame runs the program's audit hooks. Under this function Dynamo leaves them alone.
    """
    return sys._getframe(2)


def claim_thread(recorder: Recorder, trains: bool = False) -> bool:
    """Try to make this thread the loop's. Not while it loads data: a transform is no model."""
    return not getattr(_fetching, "active", False) and bool(recorder.claim(trains))


def _backward(recorder: Recorder, run: Function) -> Function:
    def hook(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        outer = None
        if recorder.thread == get_ident() or claim_thread(recorder, trains=True):
            outer = recorder.begin_backward(outputs, kwargs)
        try:
            return run(outputs, *args, **kwargs)
        except BaseException as error:
            before_reraise(recorder, error)
            raise
        finally:
            if outer is not None:
                recorder.end_backward(outer)

    return hook


def _loader_start(recorder: Recorder, start: Function) -> Function:
    def hook(loader: Any) -> Any:
        outer = None
        if recorder.thread == get_ident() and recorder.phase != DATA:
            outer = recorder.begin_fetch(None, sys._getframe(1))
        try:
            with loader_stages.in_workers_of(loader, recorder.thread is not None):
                return start(loader)
        finally:
            if outer is not None:
                recorder.switch(outer)

    return hook


def _loader_next(recorder: Recorder, fetch: Function) -> Function:
    def hook(iterator: Any) -> Any:
        outer, exhausted, caller = None, False, sys._getframe(1)
        if recorder.thread == get_ident() and recorder.phase != DATA:
            outer = recorder.begin_fetch(iterator, caller)
        _fetching.active = True
        try:
            return fetch(iterator)
        except BaseException as error:
            exhausted = isinstance(error, StopIteration)
            before_reraise(recorder, error)
            raise
        finally:
            _fetching.active = False
            if outer is not None:
                recorder.end_fetch(iterator, outer, exhausted, caller)

    return hook


def _capture(recorder: Recorder, begin: Function) -> Function:
    def hook(*args: Any, **kwargs: Any) -> Any:
        SESSION.has_graphs = True
        return begin(*args, **kwargs)

    return hook


def _replay(recorder: Recorder, replay: Function) -> Function:
    def hook(graph: Any) -> Any:
        SESSION.has_graphs = True
        outer = None
        if recorder.phase == OTHER and recorder.thread == get_ident():
            outer = recorder.begin_replay(sys._getframe(1), graph)
        try:
            return replay(graph)
        finally:
            if outer is not None:
                recorder.switch(outer)

    return hook


def _profiler_start(recorder: Recorder, prepare: Function) -> Function:
    def hook(*args: Any, **kwargs: Any) -> Any:
        recorder.yield_to_profiler()
        return prepare(*args, **kwargs)

    return hook


class _Copying:
    """A descriptor that times a tensor's copying method, such as `to`, as the transfer phase.

    `Tensor.to` still gives the original: lazy modules and tensor subclasses know it by identity.
    """

    def __init__(self, recorder: Recorder, method: Any) -> None:
        self._recorder, self._method = recorder, method
        torch = sys.modules["torch"]
        self._compiling, self._device = torch.compiler.is_dynamo_compiling, torch.device
        # PyTorch 2.6 looks a method up on the real tensor, and traces whatever it is given.
        self._compilation = hookpoints.current_compilation_getter()
        never_compile(_Copying.__get__, nor_its_callees=True)
        never_compile(_Copying._timed, nor_its_callees=True)

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        bound = self._method.__get__(tensor, owner)
        if (
            tensor is None
            or self._compiling()
            or self._recorder.phase != OTHER
            or self._compilation()
        ):
            return bound
        return partial(self._timed, tensor, bound)

    def _timed(self, tensor: Any, bound: Function, /, *args: Any, **kwargs: Any) -> Any:
        recorder, result = self._recorder, None
        # Gradient clipping calls `to` with a tensor's own device for each gradient: no transfer.
        stays = args and type(args[0]) is self._device and args[0] == tensor.device
        timed = not stays and recorder.phase == OTHER and recorder.thread == get_ident()
        if timed:
            recorder.switch(TRANSFER)
        try:
            return (result := bound(*args, **kwargs))
        except BaseException as error:
            before_reraise(recorder, error)
            raise
        finally:
            if timed:
                name = self._method.__name__
                other = args[0] if name == "copy_" and args else result
                recorder.end_copy(tensor, other, name == "pin_memory")
