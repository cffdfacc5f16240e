"""The state of a watched program: which step and which phase its loop is in."""

import time
from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any, ParamSpec, TypeVar

from truelap.backends.cuda.probe import Probe
from truelap.core.log import log, tolerating
from truelap.watching import first_steps, journal
from truelap.watching.batch_sources import FetchCosts
from truelap.watching.gpu.follower import Follower
from truelap.watching.gpu.windows import TraceWindows
from truelap.watching.journal import COMMUNICATION, EVALUATION, LAP, LOADING, OTHER, TRAINING, Write
from truelap.watching.journal_writer import JournalWriter
from truelap.watching.steps import Period, Step
from truelap.watching.vitals_log import VitalsLog

_P = ParamSpec("_P")
_R = TypeVar("_R")
_FEWEST_FOR_A_SPEED = 4  # steps; the mean of fewer swings with each checkpoint or update


def fail_safe(method: Callable[_P, _R]) -> Callable[_P, _R | None]:
    """Pass a method's errors to `self.fail`, so that they end the watching and not the program."""

    @wraps(method)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            owner: Any = args[0]
            owner.fail(error)
            return None

    return guarded


class StepClock:
    is_light = False  # whether the program's speed counts for more than the report's detail

    def __init__(
        self,
        write: Write,
        find_probe: Callable[[int | None], Probe | None],
        on_step: Callable[[int], float],
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`on_step` gets the number of steps so far, and returns the number for its next call."""
        self.journal, self.now = JournalWriter(write), now
        self._find_probe, self._on_step = find_probe, on_step
        self.thread: int | None = get_ident()  # the loop's thread; None once watching has ended
        self.phase, self.step = OTHER, Step()
        self.began = False  # whether the first step has begun
        self.counts = dict.fromkeys((TRAINING, EVALUATION, LOADING, journal.BETWEEN, LAP), 0)
        self.main = LOADING  # the kind of step that the report will be about
        self.gpu: Follower | None = None
        self.windows: TraceWindows | None = None  # set once steps, and not only laps, use the GPU
        self.may_wait = True  # False if waiting for the GPU could deadlock, as with an open receive
        self._profiled = False  # whether the program has started a profiler of its own
        self._due = 0.0  # the number of steps at which to call `on_step`
        self._since = now()
        self._communication = 0.0  # seconds so far, from which each lap takes its part
        self._first_steps: first_steps.FirstStepsLog | None = first_steps.FirstStepsLog(self._since)
        self.vitals = VitalsLog(self.journal)
        self._vitals_due = self._loop_began = 0.0
        self._speed_since = 0, 0.0  # a count of steps, and its time
        self._fetch_costs = FetchCosts()
        self.in_overheads = 0.0  # seconds so far
        self._follows_phases = True  # whether the timeline or a trace window needs each phase
        self._communicates = False

    def fail(self, error: Exception) -> None:
        gpu, self.thread, self.gpu, self.windows = self.gpu, None, None, None
        log("watching stopped after an error in truelap", error)
        with tolerating("writing the error to the journal"):  # which may itself be at fault
            self.journal.facts.fault = f"{type(error).__name__}: {error}"
        with tolerating("releasing the GPU"):
            if gpu:
                gpu.write_pending()
                gpu.probe.abandon_trace()

    def switch(self, phase: int) -> int:
        """Begin a phase, and return the one that ends. It runs ten times a step, so it is lean."""
        now = self.now()
        old = self.phase
        self.step.sums[old] += now - self._since
        if self._follows_phases:
            self._follow_phase(now, old, phase)
        self._since = now
        self.phase = phase
        return old

    def begin_communication(self) -> int:
        self._follows_phases = self._communicates = True
        return self.switch(COMMUNICATION)

    def _follow_phase(self, now: float, old: int, phase: int) -> None:
        if old == COMMUNICATION:
            self._communication += now - self._since
        self._since, self.phase = now, phase  # before anything that takes time, or is sampled
        if self._first_steps:
            self._first_steps.note(now, self.step, phase)
        try:
            if self.gpu and COMMUNICATION in (old, phase):
                self.gpu.change_phase(self.step, old, phase)
            if self.windows and self.windows.needs_phases:
                self.windows.change_phase(now, self.step, old, phase)
        except Exception as error:
            self.fail(error)

    def relabel(self, phase: int) -> None:
        """Count the running phase as `phase`, from its start."""
        self.phase = phase
        if self._first_steps:
            self._first_steps.relabel(phase)
        if self.windows:
            self.windows.relabel(phase)

    def note_overhead(self, cause: str, seconds: float, count: int) -> None:
        """Any thread may call this, even in the middle of another method."""
        step, self.in_overheads = self.step, self.in_overheads + seconds
        step.overheads = journal.added_overheads(
            step.overheads, {(cause, self.phase): (seconds, count)}
        )

    def next_step(self, batches_ahead: int = 0, fetches: bool = False) -> None:
        """`fetches` says that the new step begins by asking a running iterator for a batch."""
        now, ended, step = self.now(), self.step, Step()
        ended.sums[self.phase] += now - self._since
        self._since, self.step = now, step
        if batches_ahead:
            step.batches_ahead = batches_ahead
        if ended.refetched or self._fetch_costs.waiting:
            self._fetch_costs.settle(ended, fetches)
        elif ended.batches_ahead and ended.worked and not fetches:
            step.label = journal.PRELOADED
        if not self.began:
            self.began, self._loop_began = True, now
        else:
            self._classify(ended)
            if now >= self._vitals_due or self.vitals.has_retries:
                self._note_vitals(ended, now)
            if self.gpu and self.windows:
                self.gpu.end_step(ended, now)
                self.windows.change_step(now, ended, step, self.phase, self.main)
            else:
                self.journal.book(ended)
        if self._first_steps or not ended.number:
            self._log_first_steps(now, ended)
        self._follows_phases = bool(
            self._first_steps or self._communicates or (self.windows and self.windows.needs_phases)
        )
        if self.counts[self.main] >= self._due:
            self._due = self._on_step(self.counts[self.main])

    def _note_vitals(self, ended: Step, now: float) -> None:
        steps, gpu = self.counts[self.main], self.gpu.probe.device if self.gpu else None
        if now >= self._vitals_due:
            self._vitals_due = self.vitals.note(steps, now, gpu, self.step)
            earlier, then = self._speed_since
            if self.windows and not 0 <= steps - earlier < _FEWEST_FOR_A_SPEED:
                self._speed_since = steps, now
                if earlier and steps > earlier:
                    self.windows.note_speed((now - then) / (steps - earlier))
        if gpu and self.vitals.has_retries:
            ended.sums[journal.RETRIED] = self.vitals.retried(gpu)

    def _log_first_steps(self, now: float, ended: Step) -> None:
        if not self._first_steps and ended.kind == self.main:  # as when training follows validation
            self._first_steps = first_steps.FirstStepsLog(now)
        if self._first_steps:
            self._first_steps.note(now, self.step, self.phase)
            if self.counts[self.main] >= first_steps.STEPS_KEPT:
                self._write_first_steps()

    def _write_first_steps(self) -> None:
        first, self._first_steps = self._first_steps, None
        if first and any(self.counts.values()):
            self.journal.facts.first_steps = first.finished()

    def _classify(self, step: Step) -> None:
        if step.trains:
            step.kind = self.main = TRAINING
        elif step.called:
            step.kind = EVALUATION
            if self.main != TRAINING:
                self.main = EVALUATION
                step.label = step.label or (journal.NO_BACKWARD if step.differentiable else "")
        else:
            step.kind = LOADING if self._only_loads(step) else journal.BETWEEN
        step.number = self.counts[step.kind]
        self.counts[step.kind] += 1

    def _only_loads(self, step: Step) -> bool:
        return self.main == LOADING and bool(step.fetches) and step.exhausted is None

    def follow_gpu(self, index: int | None, for_steps: bool) -> bool:
        """Start to time GPU `index`, or the current one. False if the program does not use it."""
        if not (probe := self._find_probe(index)):
            return False
        if probe.capturing():
            return True
        if not self.gpu or self.gpu.probe is not probe:
            if self.gpu:
                self.gpu.write_pending()
            self.gpu = Follower(probe, self.journal.book, self.now)
            self.journal.facts.gpus = {probe.device: probe.describe()}
            self.journal.facts.gpu_uuid = probe.identity()
        if for_steps:
            self._follows_phases = True
            self.switch(self.phase)
            self.windows = TraceWindows(self.gpu, self.journal, lambda: self.may_wait)
            if self.is_light:
                self.windows.use_only_events()
            # Attaching CUPTI waits for the GPU, but the model has queued nothing yet.
            (self.windows.yield_to_profiler if self._profiled else self.windows.attach)()
            self.step.traced = True
            self._loop_began += self.now() - self._since
            self._since = self.now()
        return True

    @fail_safe
    def yield_to_profiler(self) -> None:
        self._profiled = True
        if self.windows:
            self.windows.yield_to_profiler()

    @fail_safe
    def begin_lap(self, name: str) -> tuple[Period, float, float] | None:
        if get_ident() == self.thread:
            self.counts[LAP] += 1
            if self.counts[LAP] == 1:
                self.journal.facts.first_lap_at = time.monotonic()
            if not self.gpu and self.counts[LAP].bit_count() <= 2:
                self.follow_gpu(None, for_steps=False)
        return None if self.thread is None else self.begin_period(LAP, name)

    def begin_period(self, kind: str, label: str) -> tuple[Period, float, float]:
        period = Period()
        period.kind, period.label, period.within = kind, label, self.step
        if self.gpu and get_ident() == self.thread:
            self.gpu.begin_lap(period)
        return period, self._communication, self.now()

    @fail_safe
    def end_lap(self, lap: Period, before: float, began: float) -> None:
        """Takes what `begin_lap` returned: `before` is the communication up to the lap's start."""
        spent, in_loop = self.now() - began, get_ident() == self.thread
        lap.sums[COMMUNICATION] = min(spent, self._communication - before) if in_loop else 0.0
        lap.sums[OTHER] = spent - lap.sums[COMMUNICATION]
        if self._first_steps and in_loop and lap.kind == LAP:
            self._first_steps.note_lap(lap.label, began, began + spent)
        if self.gpu and in_loop:
            self.gpu.end_lap(lap)
        elif self.thread is not None:
            self.journal.book(lap)

    @fail_safe
    def finish(self) -> None:
        """End the watching. The last step ends with its last work, not with what follows it."""
        faulty, self.thread, step = self.thread is None, None, self.step
        try:
            fetching = step.fetches and step.exhausted is None
            if self.began and not faulty and (step.worked or fetching):
                if self.phase != OTHER:
                    step.sums[self.phase] += self.now() - self._since
                step.label, step.places = journal.CUT_SHORT, {}
                step.overheads = {k: v for k, v in step.overheads.items() if k[1] != OTHER}
                self._classify(step)
                (self.gpu.end_unfinished if self.gpu else self.journal.book)(step)
            elif self.gpu:
                self.gpu.end_unfinished()
            self._write_first_steps()
            if self.gpu:
                caught_up = not self.gpu.probe.capturing() and self.gpu.catch_up()
                if self.windows:
                    self.windows.finish(caught_up)
            if self.began and not faulty:
                self.journal.facts.elapsed = self.now() - self._loop_began
        finally:
            if self.gpu:
                self.gpu.write_pending()
            self.gpu = self.windows = None
            self.journal.flush()
