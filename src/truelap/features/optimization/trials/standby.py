"""Starting several trials' processes side by side, so that each finds its libraries imported.

They are all idle before the first gets its order, so none disturbs another's timing.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from truelap.core.log import log
from truelap.features.optimization.trials.libraries import Libraries
from truelap.features.optimization.trials.orders import Measured, Order
from truelap.system import cpu

_MOST_WAITING = 8  # processes; a search seldom needs more than three times as many
_MEMORY_EACH = 4 << 30  # bytes that must be free for each; one takes up to a quarter of that
_USUAL_GAIN = 3  # times as soon as the first trial that a later one gets to its steps
_UNLIKE = 2  # ratio of two runs' steps that a noisy host does not explain
_PATIENCE = 3  # times the original's whole run, which importing may take


class WaitingProcess(Protocol):
    def is_ready(self, timeout: float) -> bool:
        """Wait until it has imported its libraries."""

    def run(self, order: Order, timeout: float) -> Measured: ...

    def close(self) -> None: ...


StartTrial = Callable[[Libraries | None], WaitingProcess]


class Standby(ExitStack):
    """Calling it runs a trial. Closing it ends the processes that are still waiting."""

    def __init__(self, start: StartTrial) -> None:
        super().__init__()
        self._start, self._waiting = start, list[WaitingProcess]()
        self._libraries: Libraries | None = None
        self._step: float | None = None  # the original's, when it imported them itself
        self._patience = self._share = 0.0  # seconds: for importing, and each trial's part of that

    def __call__(self, order: Order, timeout: float) -> Measured:
        if self._libraries and not self._waiting:
            self._start_several()
        began = time.monotonic()
        is_early = bool(self._waiting)
        process = self._waiting.pop() if is_early else self._start(None)
        try:
            measured = process.run(order, timeout)
        finally:
            process.close()
        seconds = time.monotonic() - began
        if is_early and not order.remedies and self._is_another_program(measured.step):
            self._give_up("the original runs at another speed")
            return self(order, timeout)
        measured.overhead = seconds + self._share - measured.stepping - measured.surveying
        if order.surveys and measured.libraries and (room := _room()) > 1:
            self._libraries, self._patience = measured.libraries, _PATIENCE * seconds
            self._step = measured.step
            measured.overhead /= min(room, _USUAL_GAIN)
        return measured

    def _start_several(self) -> None:
        began = time.monotonic()
        for _ in range(_room()):
            self._waiting.append(process := self._start(self._libraries))
            self.callback(process.close)
        deadline = began + self._patience
        if all(each.is_ready(deadline - time.monotonic()) for each in self._waiting):
            self._share = (time.monotonic() - began) / len(self._waiting)
        else:
            self._give_up("a process fails")

    def _is_another_program(self, step: float | None) -> bool:
        return bool(step and self._step and not 1 / _UNLIKE < step / self._step < _UNLIKE)

    def _give_up(self, reason: str) -> None:
        log(f"{reason} when libraries are imported early, so each trial imports its own")
        self._libraries, self._waiting, self._share = None, [], 0.0
        self.close()


def _room() -> int:
    import psutil

    fitting = int(psutil.virtual_memory().available) // _MEMORY_EACH
    return max(1, min(_MOST_WAITING, int(cpu.cores()), fitting))
