"""Timing steps and laps with CUDA events ("marks") that are read late, so that nothing waits."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from truelap.backends.cuda.probe import Probe
from truelap.watching.journal import BLOCKED, COMMUNICATION, GPU_LENGTH, GPU_TIMED
from truelap.watching.steps import Period

_PATIENCE = 10.0  # seconds to wait at the end for one step's work; a collective may never finish
_POLL = 2e-4  # seconds between looks at the GPU in that wait
_WRITE_EVERY = 0.05  # seconds; a step leaves the CPU's caches cold, so short ones are read together
_MOST_COLLECTIVES = 2000  # timed in one step, since each holds two events


class Follower:
    def __init__(
        self, probe: Probe, write: Callable[[Period], None], now: Callable[[], float]
    ) -> None:
        self.probe, self._write, self.now = probe, write, now
        self._due = now()
        self.stream = probe.stream()  # the stream on which the model last ran
        self._open: list[Period] = []
        self._pending: deque[Period] = deque()
        self._blocked_since: Any = None

    def mark(self, stream: int | None = None) -> Any:
        """Record an event, by default on the current stream. None during a graph's capture."""
        if self.probe.capturing():
            return None
        return self.probe.mark(self.probe.stream() if stream is None else stream)

    def begin(self, period: Period, mark: Any) -> None:
        period.start = mark
        self._open.append(period)

    def end(self, period: Period, mark: Any) -> None:
        period.end = mark
        if period in self._open:
            self._open.remove(period)
        self._pending.append(period)
        if mark is not None and (now := self.now()) >= self._due:
            self._due = now + _WRITE_EVERY
            self.write_finished()

    def change_phase(self, old: int, new: int) -> None:
        """Put events around a collective: NCCL returns at once, so only they show its length."""
        if new == COMMUNICATION != old:
            self._blocked_since = self.mark()
        elif old == COMMUNICATION != new and self._blocked_since and (mark := self.mark()):
            for period in (s for s in self._open if len(s.blocked) < _MOST_COLLECTIVES):
                period.blocked += ((self._blocked_since, mark),)
            self._blocked_since = None

    def write_finished(self) -> None:
        probe = self.probe
        while self._pending:
            period = self._pending[0]
            if period.start and period.end:
                if (length := probe.between(period.start, period.end)) is None:
                    return
                blocked = [probe.between(*span) for span in period.blocked]
                if None in blocked:  # on another stream, which has not got so far
                    return
                period.sums[GPU_LENGTH], period.sums[GPU_TIMED] = length, 1
                period.sums[BLOCKED] = sum(filter(None, blocked))
            self._write(self._pending.popleft())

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
        while self._pending:
            self._write(self._pending.popleft())
