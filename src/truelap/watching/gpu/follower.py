"""Timing steps and laps with CUDA events ("marks") that are read late, so that nothing waits.

While the GPU keeps up with the host, a short step is as long on its clock as on the host's. Several
steps then share one pair of marks, as recording one costs a launch-bound step several percent.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from truelap.backends.cuda.probe import Probe
from truelap.watching.journal import AFTER_MODEL, BLOCKED, COMMUNICATION, GPU_LENGTH, GPU_TIMED
from truelap.watching.outliers import host_time
from truelap.watching.steps import Period

_PATIENCE = 10.0  # seconds to wait at the end for one step's work; a collective may never finish
_POLL = 2e-4  # seconds between looks at the GPU in that wait
_WRITE_EVERY = 0.05  # seconds; a step leaves the CPU's caches cold, so short ones are read together
_MOST_COLLECTIVES = 2000  # timed in one step, since each holds two events
_MARK_EVERY = 0.05  # seconds between marks, if steps are shorter and the GPU keeps up
_KEEPING_UP = 0.1  # of the time between two marks; the two clocks may differ by this much
_TIMES_IN_A_ROW = 4  # for which the clocks must have agreed


class _Marked(NamedTuple):
    periods: Sequence[Period]
    start: Any
    end: Any


class Follower:
    def __init__(
        self, probe: Probe, write: Callable[[Period], None], now: Callable[[], float]
    ) -> None:
        self.probe, self._write, self.now = probe, write, now
        self._write_due = self._mark_due = now()
        self.stream = probe.stream()  # the stream on which the model last ran
        self._laps: list[Period] = []  # those that are open
        self._steps: list[Period] = []  # those that have ended since `_step_mark`
        self._pending: deque[_Marked] = deque()
        self._step_mark: Any = None
        self._blocked_since: Any = None
        self._agreed = 0
        self._owed = 0.0  # seconds of fetching that a step was too short to hand on

    def mark(self, stream: int | None = None) -> Any:
        """Record an event, by default on the current stream. None during a graph's capture."""
        if self.probe.capturing():
            return None
        return self.probe.mark(self.probe.stream() if stream is None else stream)

    def begin_lap(self, lap: Period) -> None:
        lap.start = self.mark()
        self._laps.append(lap)

    def end_lap(self, lap: Period) -> None:
        self.drop(lap)
        self._add(_Marked((lap,), lap.start, self.mark()))

    def drop(self, lap: Period) -> None:
        if lap in self._laps:
            self._laps.remove(lap)

    def end_step(self, step: Period, now: float) -> None:
        self._steps.append(step)
        if now >= self._mark_due or step.model_done or step.traced:
            start, self._step_mark = self._step_mark, self.mark(self.stream)
            steps, self._steps = self._steps, []
            self._mark_due = now + _MARK_EVERY * (self._agreed >= _TIMES_IN_A_ROW)
            self._add(_Marked(steps, start, self._step_mark))

    def end_unfinished(self, *last: Period) -> None:
        """As watching ends: the last step is timed by the host, like any since the last mark."""
        steps, self._steps = [*self._steps, *last], []
        self._add(_Marked(steps, None, None))

    def _add(self, marked: _Marked) -> None:
        self._pending.append(marked)
        if marked.end is not None and (now := self.now()) >= self._write_due:
            self._write_due = now + _WRITE_EVERY
            self.write_finished()

    def change_phase(self, step: Period, old: int, new: int) -> None:
        """Put events around a collective: NCCL returns at once, so only they show its length."""
        if new == COMMUNICATION != old:
            self._blocked_since = self.mark()
        elif old == COMMUNICATION != new and self._blocked_since and (mark := self.mark()):
            for period in (p for p in (step, *self._laps) if len(p.blocked) < _MOST_COLLECTIVES):
                period.blocked += ((self._blocked_since, mark),)
            self._blocked_since = None

    def write_finished(self) -> None:
        while self._pending:
            periods, start, end = self._pending[0]
            if start and end and not self._read(periods, start, end):
                return
            for period in self._pending.popleft().periods:
                self._write(period)

    def _read(self, periods: Sequence[Period], start: Any, end: Any) -> bool:
        """Give the periods their times on the GPU. False if it has not finished them."""
        between = self.probe.between
        if (length := between(start, end)) is None:
            return False
        for period in (period for period in periods if period.blocked or period.model_done):
            blocked = [between(*span) for span in period.blocked]
            if None in blocked:  # on another stream, which has not got so far
                return False
            period.sums[BLOCKED] = sum(filter(None, blocked))
            period.sums[AFTER_MODEL] = (
                period.model_done and between(period.model_done, end)
            ) or 0.0
        on_host = [host_time(period.sums) - period.moved for period in periods]
        total = sum(on_host)
        for period, own in zip(periods, on_host, strict=True):
            part = length * own / total if total else length / len(periods)
            if not period.start:  # a step, and not a lap
                part += period.moved + self._owed
                self._owed = min(0.0, part)
            period.sums[GPU_LENGTH], period.sums[GPU_TIMED] = max(0.0, part), 1
        if not periods[0].start:
            self._agreed = self._agreed + 1 if abs(length - total) <= _KEEPING_UP * total else 0
        return True

    def catch_up(self) -> bool:
        """Wait for the pending steps, as watching ends. False if the GPU stops making progress."""
        left, since = len(self._pending), time.monotonic()
        while self._pending and time.monotonic() - since < _PATIENCE:
            time.sleep(_POLL)
            self.write_finished()
            if len(self._pending) < left:
                left, since = len(self._pending), time.monotonic()
        return not self._pending

    def write_pending(self) -> None:
        steps, self._steps = self._steps, []
        while self._pending:
            for period in self._pending.popleft().periods:
                self._write(period)
        for step in steps:
            self._write(step)
