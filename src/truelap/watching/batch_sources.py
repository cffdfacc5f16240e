"""What each iterator that feeds the loop reads, and how large its batches are."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from truelap.backends.pytorch import hookpoints

_MOST_SOURCES = 64  # iterators remembered at once, as each epoch can make new ones


class Source(NamedTuple):
    iterator: "weakref.ref[Any]"
    workers: int
    loaders: Mapping[int, int]  # the number of workers, by the id of the dataset
    batch_size: int
    full_batches: float
    rest: int  # the size of the batch that follows the full ones
    reads_ahead: bool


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
    return Source(
        weakref.ref(iterator), workers, loaders, batch_size or 0, full, rest, inner is not iterator
    )
