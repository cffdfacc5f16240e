"""Following a program's GPU with events that are read late, so that nothing waits for it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from truelap.backends.cuda.probe import Probe
from truelap.watching.journal import BLOCKED, COMMUNICATION, PACE, PACED
from truelap.watching.steps import Period

_PATIENCE = 10.0  # at the end, for one step's work; a collective may never finish
_PAUSE = 2e-4
_BOOK_EVERY = 0.05  # a step leaves the host's caches cold, so short ones are booked together
_MOST_COLLECTIVES = 2000  # in one step; each holds two events


class Follower:
    def __init__(
        self, probe: Probe, book: Callable[[Period], None], now: Callable[[], float]
    ) -> None:
        self.probe, self._book, self._now = probe, book, now
        self._due = now()
        self.stream = probe.stream()
        """The one on which the model last ran."""
        self._open: list[Period] = []
        self._pending: deque[Period] = deque()
        self._blocked_since: Any = None

    def mark(self, stream: int | None = None) -> Any:
        """By default on the current stream. None while a graph is being captured."""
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
        if mark is not None and (now := self._now()) >= self._due:
            self._due = now + _BOOK_EVERY
            self.book_finished()

    def change_phase(self, old: int, new: int) -> None:
        """NCCL does not hold the host up, so only the stream shows how long a collective took."""
        if new == COMMUNICATION != old:
            self._blocked_since = self.mark()
        elif old == COMMUNICATION != new and self._blocked_since and (mark := self.mark()):
            for period in (s for s in self._open if len(s.blocked) < _MOST_COLLECTIVES):
                period.blocked += ((self._blocked_since, mark),)
            self._blocked_since = None

    def book_finished(self) -> None:
        probe = self.probe
        while self._pending:
            period = self._pending[0]
            if period.start and period.end:
                if (pace := probe.between(period.start, period.end)) is None:
                    return
                blocked = [probe.between(*span) for span in period.blocked]
                if None in blocked:  # on another stream, which has not got so far
                    return
                period.sums[PACE], period.sums[PACED] = pace, 1
                period.sums[BLOCKED] = sum(filter(None, blocked))
            self._book(self._pending.popleft())

    def catch_up(self) -> bool:
        """When watching ends. False if the GPU stopped making progress."""
        left, since = len(self._pending), time.monotonic()
        while self._pending and time.monotonic() - since < _PATIENCE:
            time.sleep(_PAUSE)
            self.book_finished()
            if len(self._pending) < left:
                left, since = len(self._pending), time.monotonic()
        return not self._pending

    def book_the_rest(self) -> None:
        while self._pending:
            self._book(self._pending.popleft())
