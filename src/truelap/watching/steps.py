"""Where one step ends and the next begins.

A step runs from one fetch to the next. Where fetches do not pace the loop, because it has no
DataLoader or fetches several batches at once, it ends when the model is called from the same place.
"""

import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from truelap.watching.journal import COLUMNS, UPDATES, Place

CallSite = tuple[object, ...]
"""What is called, and from where."""
_MOST_UPDATES_FOR_A_BATCH, _MOST_SEEN = 64, 256
_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Period:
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


class Step(Period):
    called = backward = trains = worked = differentiable = validates = False
    cut_off = False
    """Whether a check, and no fetch since, has parted it from the step that has its batch."""
    batches_ahead = updates = 0
    fetches: tuple[int, ...] = ()
    exhausted: int | None = None
    """The id of an iterator that has ended."""
    source: "weakref.ref[Any] | None" = None
    sites: tuple[CallSite, ...] = ()
    settled: tuple[CallSite, ...] = ()
    """The sites that a backward pass or an update has followed."""
    interrupted: tuple[CallSite, ...] = ()
    """In a check, the sites at which training goes on."""

    def note_backward(self) -> None:
        self.backward = self.trains = self.worked = True
        self.settled = self.sites

    def note_update(self) -> None:
        self.trains = self.worked = True
        self.updates += 1
        self.sums[UPDATES] = 1
        self.settled = self.sites

    @property
    def paced(self) -> bool:
        return self.source is not None and self.source() is not None

    def ends_at(
        self, site: CallSite, awaits_backward: bool, validates: bool, regular: bool
    ) -> bool:
        """Whether work at this site begins another step."""
        switched = (
            self.trains if validates else self.validates and not self.trains and awaits_backward
        )
        turns = switched and any(site[0] == known[0] for known in self.sites)
        if not turns and site not in (self.settled if awaits_backward or regular else self.sites):
            return False
        # A loop within a batch, as in generating text or training a critic, stays one step.
        return not self.paced or self.batches_ahead > 0 or self.updates >= _MOST_UPDATES_FOR_A_BATCH


class ValidationCalls:
    """Telling calls without gradients apart. Those in every step are its work, as a teacher's are.

    Those that come now and then check the model, and interrupt the training.
    """

    def __init__(self) -> None:
        self._seen: dict[CallSite, tuple[int, bool]] = {}
        self._cut_batches = True

    def is_regular(self, site: CallSite, trained: int) -> bool:
        """`trained` counts the steps that have trained so far."""
        last, regular = self._seen.get(site, (None, False))
        if last != trained:
            if len(self._seen) >= _MOST_SEEN:
                self._seen.clear()
            self._seen[site] = trained, (regular := last == trained - 1)
        return regular

    def interrupt(self, step: Step, site: CallSite, validates: bool) -> bool:
        """Not every program calls `eval()`, so a module that the step has trained counts too."""
        if not step.trains or step.batches_ahead or (step.paced and not self._cut_batches):
            return False
        return validates or any(site[0] == known[0] for known in step.settled)

    def review(self, cut_off: Step) -> None:
        """If the batch's training went on, cutting it makes too many steps."""
        self._cut_batches &= not cut_off.trains
