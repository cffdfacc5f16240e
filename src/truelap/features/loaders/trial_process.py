"""The child process in which trials run, started again whenever a trial has hung or killed it."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from truelap.backends.pytorch import modes
from truelap.core.units import duration
from truelap.features.loaders.trial import TO_START, Rig
from truelap.system.children import Child, ChildLost, ChildTimeout
from truelap.system.process_tree import cpu_time, has_dead_child
from truelap.watching import session
from truelap.watching.startup import boot

_Answer = TypeVar("_Answer")
_P = ParamSpec("_P")
MakeLoader = Callable[[], tuple[Any, Callable[[Any], object] | None]]
"""Returns the loader and its step. It is called in the child."""

_LOOK = 0.5  # seconds over which a silent child's use of the CPU is measured
_BUSY_SHARE = 0.1  # of a core; a child that uses less is waiting, and not working
_IF_BUSY = 60.0  # seconds for a silent child that is working, as workers are while they import


class TrialProcess:
    def __init__(self, make: MakeLoader, patience: float, fork: bool = False) -> None:
        """`patience` is the most seconds that one batch or one step may take."""
        self._make, self._patience, self._fork = make, patience, fork
        self._children: list[Child[Rig]] = []
        self._child: Child[Rig] | None = None

    @property
    def paused(self) -> float:
        """Seconds spent on starting and warming up, which do not count against the budget."""
        return sum(child.paused for child in self._children)

    def ask(
        self, function: Callable[Concatenate[Rig, _P], _Answer], *args: _P.args, **_: _P.kwargs
    ) -> _Answer:
        if self._child is None:
            forks = modes.of_this_thread() if self._fork else None
            unwatched = {boot.FOLDER: ""}
            self._child = Child(partial(_set_up, self._make), unwatched, None, forks, TO_START)
            self._children.append(self._child)
        try:
            self._child.send(function, *args)
            answer: _Answer = self._wait(self._child)
        except BaseException:
            self.close()
            raise
        return answer

    def _wait(self, child: Child[Rig]) -> Any:
        waited = 0.0
        try:
            while True:
                with suppress(ChildTimeout):
                    return child.answer(self._patience - _LOOK)
                used, waited = cpu_time(child.pid), waited + self._patience
                with suppress(ChildTimeout):
                    return child.answer(_LOOK)
                if cpu_time(child.pid) - used < _BUSY_SHARE * _LOOK or waited >= _IF_BUSY:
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


def _set_up(make: MakeLoader) -> Rig:
    if session.current:
        session.current.abandon()
    warnings.filterwarnings("ignore", "This DataLoader will create|'pin_memory' argument is set")
    return Rig(*make())
