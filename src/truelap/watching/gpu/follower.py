"""Following a program's GPU with events that are read late, so that nothing waits for it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from truelap.backends.backend import Probe
from truelap.watching.journal import BLOCKED, COMMUNICATION, PACE, PACED
from truelap.watching.steps import Stretch

_PATIENCE = 10.0  # at the end, for one step's work; a collective may never finish
_PAUSE = 2e-4
_BOOK_EVERY = 0.05  # a step leaves the host's caches cold, so short ones are booked together
_MOST_COLLECTIVES = 2000  # in one step; each holds two events


class Follower:
    def __init__(
        self, probe: Probe, book: Callable[[Stretch], None], now: Callable[[], float]
    ) -> None:
        self.probe, self._book, self._now = probe, book, now
        self._due = now()
        self.stream = probe.stream()
        """The one on which the model last ran."""
        self._open: list[Stretch] = []
        self._pending: deque[Stretch] = deque()
        self._blocked_since: Any = None

    def mark(self, stream: int | None = None) -> Any:
        """By default on the current stream. None while a graph is being captured."""
        if self.probe.capturing():
            return None
        return self.probe.mark(self.probe.stream() if stream is None else stream)

    def begin(self, stretch: Stretch, mark: Any) -> None:
        stretch.start = mark
        self._open.append(stretch)

    def end(self, stretch: Stretch, mark: Any) -> None:
        stretch.end = mark
        if stretch in self._open:
            self._open.remove(stretch)
        self._pending.append(stretch)
        if mark is not None and (now := self._now()) >= self._due:
            self._due = now + _BOOK_EVERY
            self.book_finished()

    def change_phase(self, old: int, new: int) -> None:
        """NCCL does not hold the host up, so only the stream shows how long a collective took."""
        if new == COMMUNICATION != old:
            self._blocked_since = self.mark()
        elif old == COMMUNICATION != new and self._blocked_since and (mark := self.mark()):
            for stretch in (s for s in self._open if len(s.blocked) < _MOST_COLLECTIVES):
                stretch.blocked += ((self._blocked_since, mark),)
            self._blocked_since = None

    def book_finished(self) -> None:
        probe = self.probe
        while self._pending:
            stretch = self._pending[0]
            if stretch.start and stretch.end:
                if (pace := probe.between(stretch.start, stretch.end)) is None:
                    return
                blocked = [probe.between(*span) for span in stretch.blocked]
                if None in blocked:  # on another stream, which has not got so far
                    return
                stretch.sums[PACE], stretch.sums[PACED] = pace, 1
                stretch.sums[BLOCKED] = sum(filter(None, blocked))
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
