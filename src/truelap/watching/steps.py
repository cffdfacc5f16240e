"""Where one step ends and the next begins.

A step runs from one fetch to the next. Where fetches do not pace the loop, because it has no
DataLoader or fetches several batches at once, it ends when the model is called from the same place.
"""

import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from truelap.watching.journal import COLUMNS, UPDATES, Place

Site = tuple[object, ...]
"""What is called, and from where."""
_MOST_UPDATES_FOR_A_BATCH = _MOST_REPEATED = 64
_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Stretch:
    """A step or a lap, whose GPU events are read once the GPU has passed them.

    One is made for every step, so what most steps leave alone has its default on the class.
    """

    kind = label = ""
    number = 0
    start: Any = None
    end: Any = None
    blocked: tuple[tuple[Any, Any], ...] = ()
    places: Mapping[Place, float] = _NOTHING
    loaders: Mapping[int, int] = _NOTHING
    """Worker counts, by the id of each dataset."""

    def __init__(self) -> None:
        self.sums = [0.0] * COLUMNS


class Step(Stretch):
    called = backward = trains = worked = differentiable = validates = False
    cut_off = False
    """Whether a check, and no fetch since, has parted it from the step that has its batch."""
    batches_ahead = updates = 0
    fetches: tuple[int, ...] = ()
    exhausted: int | None = None
    """The id of an iterator that has ended."""
    source: "weakref.ref[Any] | None" = None
    sites: tuple[Site, ...] = ()
    settled: tuple[Site, ...] = ()
    """The sites that a backward pass or an update has followed."""

    def note_backward(self) -> None:
        self.backward = self.trains = self.worked = True
        self.settled = self.sites

    def note_update(self) -> None:
        self.trains = self.worked = True
        self.updates += 1
        self.sums[UPDATES] = 1
        self.settled = self.sites

    def ends_at(self, site: Site, awaits_backward: bool, validates: bool) -> bool:
        """Whether work at this site begins another step."""
        switched = (
            self.trains if validates else self.validates and not self.trains and awaits_backward
        )
        turns = switched and any(site[0] == known[0] for known in self.sites)
        if not turns and site not in (self.settled if awaits_backward else self.sites):
            return False
        # A loop within a batch, as in generating text or training a critic, stays one step.
        paced = self.source is not None and self.source() is not None
        return not paced or self.batches_ahead > 0 or self.updates >= _MOST_UPDATES_FOR_A_BATCH


class Checks:
    """Which calls without gradients check the model, and so are no part of training it."""

    def __init__(self) -> None:
        self._repeated: set[Site] = set()
        self._end_batches = True

    def include(self, step: Step, site: Site, callee: object) -> bool:
        """Not every program calls `eval()`. A call that repeats with no training between tells."""
        repeats = site in step.sites and site not in step.settled
        if repeats and len(self._repeated) < _MOST_REPEATED:
            self._repeated.add(site)
        return site in self._repeated or getattr(callee, "training", True) is False

    def end(self, step: Step, site: Site) -> bool:
        """Whether a check at this site ends a step although its batch is still the latest."""
        return self._end_batches and any(site[0] == known[0] for known in step.settled)

    def review(self, cut_off: Step) -> None:
        """If training went on, the call was part of it, as when a GAN makes fakes in `eval()`."""
        self._end_batches &= not cut_off.trains
