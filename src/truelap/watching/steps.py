"""Where one step of a loop ends and the next begins. `Recorder` applies these rules.

A step ends at the next fetch of a batch, if it has done work or has exhausted another iterator.
Until the program first calls a model, it also ends at a second fetch from the same iterator.

A step ends at a model call (or, without a model, at a backward pass or an update) in three cases:
1. Validation starts: after the step has trained, a call without gradients comes that did not come
   in the step before. See `ValidationCalls.interrupts`.
2. Training resumes after such validation, at one of the call sites that the validation interrupted.
3. A call site repeats, or a module switches between training and validation, and no DataLoader is
   giving one batch for each step. See `Step.ends_at`.

No step ends inside an optimizer's closure.
"""

import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from truelap.watching.journal import COLUMNS, UPDATES, Place

CallSite = tuple[object, ...]  # the id of what is called, then the place that calls it
_MOST_UPDATES = 64  # for one batch; beyond that, the loop is reusing one batch for many steps
_MOST_SITES_SEEN = 256  # call sites remembered at once, to bound memory
_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Period:
    """A step or a lap, whose GPU events are read once the GPU has passed them.

    One is made for every step, so what most steps leave alone has its default on the class.
    """

    kind = label = ""  # as in `StepSums`
    number = 0  # among the steps of its kind, from 0
    start: Any = None  # a CUDA event, as is `end`
    end: Any = None
    blocked: tuple[tuple[Any, Any], ...] = ()  # the pair of events around each collective
    places: Mapping[Place, float] = _NOTHING  # seconds of "other" that were sampled at each line
    loaders: Mapping[int, int] = _NOTHING  # worker counts, by the id of each dataset

    def __init__(self) -> None:
        self.sums = [0.0] * COLUMNS


class Step(Period):
    called = False  # a model has been called
    backward = False  # a backward pass has run
    trains = False  # a backward pass or an optimizer's update has run
    worked = False  # `called` or `trains`
    differentiable = False  # its first model call (once training, any call) had gradients on
    validates = False  # its first model call was without gradients, to a module in `eval()`
    cut_off = False  # a validation call split it off from the step that fetched its batch
    batches_ahead = 0  # batches that are already fetched for the steps after this one
    updates = 0  # calls of an optimizer's `step`
    fetches: tuple[int, ...] = ()  # the ids of the iterators that it has fetched from
    exhausted: int | None = None  # the id of an iterator that ran out in it
    source: "weakref.ref[Any] | None" = None  # the iterator of its latest fetch
    sites: tuple[CallSite, ...] = ()  # the call sites at which it has done work
    settled: tuple[CallSite, ...] = ()  # the `sites` that a backward pass or an update followed
    interrupted: tuple[CallSite, ...] = ()  # in validation, the call sites where training resumes

    def note_backward(self) -> None:
        self.backward = self.trains = self.worked = True
        self.settled = self.sites

    def note_update(self) -> None:
        self.trains = self.worked = True
        self.updates += 1
        self.sums[UPDATES] = 1
        self.settled = self.sites

    @property
    def has_loader(self) -> bool:
        """Whether the step fetched from an iterator that the program still holds."""
        return self.source is not None and self.source() is not None

    def ends_at(self, site: CallSite, will_train: bool, validates: bool, regular: bool) -> bool:
        """Whether a call from `site` begins another step.

        If the call `will_train`, or is `regular` (it comes in every step), then its call site
        counts as repeated only after a backward pass or an update.
        """
        switched = self.trains if validates else self.validates and not self.trains and will_train
        changes_mode = switched and any(site[0] == known[0] for known in self.sites)
        if not changes_mode and site not in (self.settled if will_train or regular else self.sites):
            return False
        # A loop within a batch, as in generating text or training a critic, stays one step.
        return not self.has_loader or self.batches_ahead > 0 or self.updates >= _MOST_UPDATES


class ValidationCalls:
    """Tells validation from the calls without gradients that come in every step, as a teacher's."""

    def __init__(self) -> None:
        self._seen: dict[CallSite, tuple[int, bool]] = {}
        self._cut_batches = True

    def is_regular(self, site: CallSite, trained: int) -> bool:
        """Whether the training step before also had this call. `trained` counts those steps."""
        last, regular = self._seen.get(site, (None, False))
        if last != trained:
            if len(self._seen) >= _MOST_SITES_SEEN:
                self._seen.clear()
            self._seen[site] = trained, (regular := last == trained - 1)
        return regular

    def interrupts(self, step: Step, site: CallSite, validates: bool) -> bool:
        """Whether a call without gradients, and not a regular one, ends a step that has trained.

        Not every program calls `eval()`, so a call of a module that the step trained counts too.
        """
        if not step.trains or step.batches_ahead or (step.has_loader and not self._cut_batches):
            return False
        return validates or any(site[0] == known[0] for known in step.settled)

    def review(self, cut_off: Step) -> None:
        """Stop splitting batches if one trained on after its validation: that makes extra steps."""
        self._cut_batches &= not cut_off.trains
