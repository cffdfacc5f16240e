"""Timing what Python and PyTorch do besides the program's work: compiling, collecting, checking."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints, recompiles
from truelap.core.log import tolerating
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches
from truelap.results import findings

COMPILING, COLLECTING = findings.recompiling.code, findings.gc_pauses.code
DEBUGGING = findings.debug_mode.code
_OLDEST = 2  # the generation of a full collection; younger ones take well under a millisecond

# It gets the cause, its seconds, and how many recompilations or full collections those were.
OverheadSink = Callable[[str, float, int], object]


class Overhead(NamedTuple):
    time: float = 0.0
    times: int = 0

    def plus(self, time: float, times: int) -> "Overhead":
        return Overhead(self.time + time, self.times + times)


class OverheadHooks:
    """Reports each overhead as it ends. One inside another counts as the outer one."""

    def __init__(self, sink: OverheadSink, now: Callable[[], float], patches: Patches) -> None:
        self._sink, self._now, self._patches = sink, now, patches
        self._running: str | None = None
        self._began = 0.0
        self.guards = recompiles.FailedGuards()
        self.before_compiling: Callable[[], object] = bool
        gc.callbacks.append(self._on_collection)
        patches.callback(self._leave_collector)
        patches.callback(when_imported("torch", self._hook_pytorch))

    def _leave_collector(self) -> None:
        gc.callbacks[:] = [each for each in gc.callbacks if each != self._on_collection]

    def _hook_pytorch(self) -> None:
        if pytorch.loaded():
            # A collection can begin in the middle of a compiled function.
            hookpoints.never_compile(OverheadHooks._on_collection, nor_its_callees=True)
            self._patches.wrap(hookpoints.ANOMALY_STACK, self._timing_stacks)
            self._patches.callback(when_imported(hookpoints.DYNAMO, self._hook_compiler))

    def _hook_compiler(self) -> None:
        self._patches.wrap(hookpoints.COMPILE_BEGINS, partial(_after, self._begin_compiling))
        self._patches.wrap(hookpoints.COMPILE_ENDS, partial(_after, self._end_compiling))

    def _begin(self, cause: str) -> None:
        if self._running is None:
            self._running, self._began = cause, self._now()

    def _end(self, cause: str, count: int) -> None:
        if self._running == cause:
            self._running = None
            self._sink(cause, self._now() - self._began, count)

    def _on_collection(self, moment: str, details: dict[str, int]) -> None:
        if details["generation"] != _OLDEST:
            return
        if moment == "start":
            self._begin(COLLECTING)
        else:
            self._end(COLLECTING, 1)

    def _begin_compiling(self) -> None:
        self.before_compiling()
        self._begin(COMPILING)

    def _end_compiling(self) -> None:
        self._end(COMPILING, self.guards.note_new())

    def _timing_stacks(self, format_stack: Function) -> Function:
        """Anomaly detection keeps the Python stack of each operator, which is most of its cost."""

        def timed() -> Any:
            self._begin(DEBUGGING)
            try:
                return _without_this_frame(format_stack())
            finally:
                self._end(DEBUGGING, 0)

        hookpoints.never_compile(timed, nor_its_callees=True)
        return timed


def _without_this_frame(stack: list[str]) -> list[str]:
    return stack[:-1] if stack and __file__ in stack[-1] else stack


def _after(action: Callable[[], None], function: Function) -> Function:
    def hook(*args: Any) -> Any:
        with tolerating("timing the compiler"):
            action()
        return function(*args)

    hookpoints.never_compile(hook, nor_its_callees=True)
    return hook
