"""Where one step ends and the next begins.

A step runs from one fetch to the next. Where fetches do not pace the loop, because it has no
DataLoader or fetches several batches at once, it ends when the model is called from the same place.
"""

import weakref
from collections.abc import Hashable
from typing import Any

from truelap.watching.journal import COLUMNS, UPDATES, Place

_MOST_UPDATES_FOR_A_BATCH = 64
_MOST_SITES = 10_000


class Stretch:
    """A step or a lap, whose GPU events are read once the GPU has passed them."""

    __slots__ = ("blocked", "end", "kind", "label", "number", "places", "start", "sums")

    def __init__(self, kind: str = "", label: str = "") -> None:
        self.kind, self.label, self.number = kind, label, 0
        self.sums = [0.0] * COLUMNS
        self.places: dict[Place, float] = {}
        self.start: Any = None
        self.end: Any = None
        self.blocked: list[tuple[Any, Any]] = []


class Step(Stretch):
    __slots__ = (
        *("backward", "batches_ahead", "called", "differentiable", "exhausted", "fetches"),
        *("loaders", "settled", "sites", "source", "updates"),
    )

    def __init__(self, batches_ahead: int = 0) -> None:
        super().__init__()
        self.called = self.backward = self.differentiable = False
        self.batches_ahead = batches_ahead
        self.updates = 0
        self.fetches: set[int] = set()
        self.loaders: dict[int, int] = {}
        """Worker counts, by the id of each dataset."""
        self.source: weakref.ref[Any] | None = None
        self.exhausted: int | None = None
        self.sites: set[Hashable] = set()
        self.settled: frozenset[Hashable] = frozenset()
        """The sites that a backward pass has followed."""

    @property
    def trains(self) -> bool:
        return self.backward or bool(self.sums[UPDATES])

    @property
    def worked(self) -> bool:
        return self.called or self.trains

    def note_fetch(self, source: object) -> None:
        self.batches_ahead += id(source) in self.fetches
        self.fetches.add(id(source))
        self.source = weakref.ref(source)

    def note_site(self, site: Hashable) -> None:
        if len(self.sites) < _MOST_SITES:
            self.sites.add(site)

    def note_backward(self) -> None:
        self.backward = True
        self.settled = frozenset(self.sites)

    def note_update(self) -> None:
        self.updates += 1
        self.sums[UPDATES] = 1
        self.settled = frozenset(self.sites)

    def ends_at(self, site: Hashable, awaits_backward: bool) -> bool:
        """Whether work at this site begins another step."""
        if site not in (self.settled if awaits_backward else self.sites):
            return False
        # A loop within a batch, as in generating text or training a critic, stays one step.
        paced = self.source is not None and self.source() is not None
        return not paced or self.batches_ahead > 0 or self.updates >= _MOST_UPDATES_FOR_A_BATCH
