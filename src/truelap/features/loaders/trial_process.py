"""The child process in which trials run, started again whenever a trial has hung or killed it."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from truelap.backends.pytorch import modes
from truelap.core.units import duration
from truelap.features.loaders.trial import START_TIMEOUT, TrialRunner
from truelap.system.children import Child, ChildLost, ChildTimeout
from truelap.system.process_tree import cpu_time, has_dead_child
from truelap.watching import session
from truelap.watching.startup import boot

_Answer = TypeVar("_Answer")
_P = ParamSpec("_P")
_RunnerCall = Callable[Concatenate[TrialRunner, _P], _Answer]
MakeLoader = Callable[[], tuple[Any, Callable[[Any], object] | None]]  # gives (loader, step)

_CPU_CHECK_TIME = 0.5  # seconds in which a silent child's CPU use shows whether it hangs
_BUSY_SHARE = 0.1  # of a core; a child that uses less is waiting rather than working
_BUSY_TIMEOUT = 60.0  # seconds for a silent child that is working, as workers are while importing


class TrialProcess:
    def __init__(self, make: MakeLoader, timeout: float, fork: bool = False) -> None:
        """The child calls `make`. `timeout` is the most seconds that a batch or a step may take."""
        self._make, self._timeout, self._fork = make, timeout, fork
        self._children: list[Child[TrialRunner]] = []
        self._child: Child[TrialRunner] | None = None

    @property
    def paused(self) -> float:
        """Seconds spent on starting and warming up, which do not count against the budget."""
        return sum(child.paused for child in self._children)

    def call(self, method: "_RunnerCall[_P, _Answer]", *args: _P.args, **_: _P.kwargs) -> _Answer:
        """Call a method of the child's `TrialRunner`, and start the child if there is none."""
        if self._child is None:
            fork_within = modes.of_this_thread() if self._fork else None
            unwatched = {boot.FOLDER: ""}  # so that `truelap run` does not watch the trials
            make = partial(_set_up, self._make)
            self._child = Child(make, unwatched, None, fork_within, START_TIMEOUT)
            self._children.append(self._child)
        try:
            self._child.send(method, *args)
            answer: _Answer = self._wait(self._child)
        except BaseException:
            self.close()
            raise
        return answer

    def _wait(self, child: Child[TrialRunner]) -> Any:
        waited = 0.0
        try:
            while True:
                with suppress(ChildTimeout):
                    return child.answer(self._timeout - _CPU_CHECK_TIME)
                used, waited = cpu_time(child.pid), waited + self._timeout
                with suppress(ChildTimeout):
                    return child.answer(_CPU_CHECK_TIME)
                is_idle = cpu_time(child.pid) - used < _BUSY_SHARE * _CPU_CHECK_TIME
                if is_idle or waited >= _BUSY_TIMEOUT:
                    break
        except ChildLost as error:
            raise ChildLost(f"the trial's process {error.problem}") from None
        if has_dead_child(child.pid):
            raise ChildLost("a worker crashed or was killed")
        wait = duration(waited)
        raise ChildLost(f"stuck: no batch or step in {wait}; a larger budget waits longer")

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


def _set_up(make: MakeLoader) -> TrialRunner:
    if session.current:
        session.current.abandon()
    warnings.filterwarnings("ignore", "This DataLoader will create|'pin_memory' argument is set")
    return TrialRunner(*make())
