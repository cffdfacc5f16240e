"""What each iterator that feeds the loop reads, and how large its batches are."""

import weakref
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from truelap.backends.pytorch import hookpoints
from truelap.introspect.control_flow import Position
from truelap.watching.journal import DATA
from truelap.watching.steps import Step

_MOST_SOURCES = 64  # iterators remembered at once, as each epoch can make new ones


class Source(NamedTuple):
    iterator: "weakref.ref[Any]"
    workers: int
    loaders: Mapping[int, int]  # the number of workers, by the id of the dataset
    batch_size: int
    full_batches: float
    rest: int  # the size of the batch that follows the full ones
    reads_ahead: bool
    positions: dict[int, Position]  # where the program fetches from it, by the caller's offset


class Sources:
    """A cache of each iterator's `Source`, because a dataset's `len` can be slow."""

    def __init__(self) -> None:
        self._known: dict[int, Source] = {}

    def of(self, iterator: object, exhausted: bool) -> Source:
        source = self._known.get(id(iterator))
        if source is None or source.iterator() is not iterator:
            if len(self._known) >= _MOST_SOURCES:
                self._known.clear()
            source = self._known[id(iterator)] = _source(iterator, exhausted)
        return source


def _source(iterator: object, exhausted: bool) -> Source:
    inner = getattr(iterator, "batches", iterator)  # the iterator that `prefetch` wraps
    dataset, workers, batch_size = hookpoints.loader_of(inner)
    loaders = {} if exhausted and dataset is None else {id(dataset): workers}
    samples = hookpoints.samples_in_epoch(inner)
    full, rest = divmod(samples, batch_size) if samples and batch_size else (float("inf"), 0)
    sizes = batch_size or 0, full, rest
    return Source(weakref.ref(iterator), workers, loaders, *sizes, inner is not iterator, {})


class FetchCosts:
    """Counts the time of each fetch in the step that uses the batch, if that is a later one."""

    def __init__(self) -> None:
        self.waiting: deque[float] = deque()

    def settle(self, step: Step, fetches_next: bool) -> None:
        """Call this as `step` ends. Only one batch, a look-ahead's, waits beyond the next fetch."""
        fetching = step.sums[DATA]
        if step.fetches:
            self.waiting += (b - a for a, b in pairwise((0.0, *step.refetched, fetching)))
        kept = int(step.exhausted is None) if fetches_next else step.batches_ahead + 1
        kept = min(kept, len(self.waiting) - 1) if step.worked else 0
        used = sum(self.waiting.popleft() for _ in range(len(self.waiting) - max(0, kept)))
        step.sums[DATA] = used if step.fetches else used + fetching
        step.moved = step.sums[DATA] - fetching
