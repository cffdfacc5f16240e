"""Where one step of a loop ends and the next begins. `Recorder` applies these rules.

A fetch of a batch ends a step that has done work, or in which another iterator ran out. Until the
program first calls a model, a second fetch from the same iterator ends it too.

Whether a model call ends a step (or without a model, a backward pass or an update) depends on what
paces the step and on what the call is: see `ENDED_BY`. No step ends inside an optimizer's closure.
"""

import weakref
from collections.abc import Mapping
from types import FrameType, MappingProxyType
from typing import Any

from truelap.introspect.control_flow import Position, can_return_to
from truelap.watching.journal import COLUMNS, UPDATES, Overheads, Place

CallSite = tuple[object, ...]  # the id of what is called, then the place that calls it
_MOST_SITES_SEEN = 256  # call sites remembered at once, to bound memory
_NOTHING: Mapping[Any, Any] = MappingProxyType({})

# A call's role in the program.
TRAINS = "trains"  # it has gradients, in a program that has trained
MAY_TRAIN = "may train"  # it has gradients, before any training: it may also be careless inference
TEACHES = "teaches"  # it has none, but comes in every training step
INFERS = "infers"  # any other call

# What a call is to the running step. It can be several of these at once, or none.
REPEAT = "repeat"  # its site has had its turn in this step, or its module has changed modes
CHECK = "check"  # it infers, after the step has trained
RESUMPTION = "resumption"  # it is at a site whose step a check has ended

# What paces a step, and the calls that then end it.
UNPACED = "no loader"
STOCKED = "batches that were fetched ahead"
PACED = "the loop that fetched its batch"
LOOPING = "that loop, in which training has gone on with a batch after a check"
ENDED_BY = {
    UNPACED: {REPEAT, CHECK, RESUMPTION},
    STOCKED: {REPEAT, RESUMPTION},
    PACED: {CHECK, RESUMPTION},
    LOOPING: {RESUMPTION},
}


class Period:
    """A step, a lap or a token, whose GPU events are read once the GPU has passed them.

    One is made for every step, so what most steps leave alone has its default on the class.
    """

    kind = label = ""  # as in `StepSums`
    number = 0  # among the steps of its kind, from 0
    start: Any = None  # a CUDA event
    model_done: Any = None  # in validation, the event after the last model call
    blocked: tuple[tuple[Any, Any], ...] = ()  # the pair of events around each collective
    places: Mapping[Place, float] = _NOTHING  # the seconds that were sampled at each line
    overheads: Overheads = _NOTHING
    loaders: Mapping[int, int] = _NOTHING  # worker counts, by the id of each dataset
    batch_size = 0  # of the loader that it fetched from last
    moved = 0.0  # seconds of fetching taken over from an earlier step; negative if handed on
    traced = False  # whether tracing has slowed it
    within: "Period | None" = None  # the step that a lap or a token began in

    def __init__(self) -> None:
        self.sums = [0.0] * COLUMNS


class Step(Period):
    called = False  # a model has been called
    backward = False  # a backward pass has run
    trains = False  # a backward pass or an optimizer's update has run
    worked = False  # `called` or `trains`
    differentiable = False  # its first model call (once training, any call) had gradients on
    validates = False  # its first model call was without gradients, to a module in `eval()`
    cut_off = False  # a check split it off from the step that fetched its batch
    batches_ahead = 0  # batches that are already fetched for the steps after this one
    updates = 0  # calls of an optimizer's `step`
    fetches: tuple[int, ...] = ()  # the ids of the iterators that it has fetched from
    refetched: tuple[float, ...] = ()  # its seconds of data so far, at each repeated fetch
    exhausted: int | None = None  # the id of an iterator that ran out in it
    source: "weakref.ref[Any] | None" = None  # the iterator of its latest fetch
    fetched_at: Position = _NOTHING  # where the program was at that fetch
    sites: tuple[CallSite, ...] = ()  # the call sites at which it has done work
    settled: tuple[CallSite, ...] = ()  # the `sites` that a backward pass or an update followed
    interrupted: tuple[CallSite, ...] = ()  # after a check, the call sites where training resumes

    def note_backward(self) -> None:
        self.backward = self.trains = self.worked = True
        self.settled = self.sites

    def note_update(self) -> None:
        self.trains = self.worked = True
        self.updates += 1
        self.sums[UPDATES] = 1
        self.settled = self.sites

    def pace(self, caller: FrameType, loops_after_checks: bool) -> str:
        """A key of `ENDED_BY`. A batch that was only peeked at has no loop that comes back."""
        if self.batches_ahead:
            return STOCKED
        is_held = self.source is not None and self.source() is not None
        if not (is_held and can_return_to(self.fetched_at, caller)):
            return UNPACED
        return LOOPING if loops_after_checks else PACED

    def events_in(self, site: CallSite, role: str, validates: bool) -> set[str]:
        """What a call from `site`, with this `role`, is to this step.

        A part of training may come many times before the backward pass or the update that ends its
        turn. Not every program calls `eval()`, so any call of a module just trained can be a check.
        """
        events = {RESUMPTION} if site in self.interrupted else set()
        trains_again = role == TRAINS and self.validates and not self.trains
        changes_mode = (self.trains if validates else trains_again) and _calls_module(
            self.sites, site
        )
        if changes_mode or site in (self.settled if role in (TRAINS, TEACHES) else self.sites):
            events.add(REPEAT)
        if role == INFERS and self.trains and (validates or _calls_module(self.settled, site)):
            events.add(CHECK)
        return events


def _calls_module(sites: tuple[CallSite, ...], site: CallSite) -> bool:
    return any(known[0] == site[0] for known in sites)


class RegularCalls:
    """Knows the calls without gradients that come in every training step, as a teacher's do."""

    def __init__(self) -> None:
        self._seen: dict[CallSite, tuple[int, bool]] = {}

    def include(self, site: CallSite, trained: int) -> bool:
        """Whether the training step before also had this call. `trained` counts those steps."""
        last, regular = self._seen.get(site, (None, False))
        if last != trained:
            if len(self._seen) >= _MOST_SITES_SEEN:
                self._seen.clear()
            self._seen[site] = trained, (regular := last == trained - 1)
        return regular
