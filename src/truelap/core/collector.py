"""Keeping Python's garbage collector out of work that makes many small objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30  # collections of young objects before a full one


@contextmanager
def without_full_collections(youngest: int | None = None) -> Iterator[None]:
    """Python would pause to search its whole heap. `youngest` replaces its first threshold."""
    thresholds = gc.get_threshold()
    gc.set_threshold(youngest or thresholds[0], thresholds[1], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
