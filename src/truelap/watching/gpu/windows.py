"""Tracing a "window" of a few steps now and then, to see what the GPU does in each phase.

Attaching and detaching CUPTI wait for the GPU, so both happen only when it is idle anyway. If it is
never idle, CUPTI stays attached, and the queued work hides what that adds to each launch.
"""

import math
from collections.abc import Callable

from truelap.backends import pytorch
from truelap.backends.pytorch.hookpoints import has_optimizer
from truelap.core.errors import Unavailable
from truelap.core.log import log, tolerating
from truelap.watching.gpu import attribution
from truelap.watching.gpu.attribution import Moment
from truelap.watching.gpu.follower import Follower
from truelap.watching.journal import COMMUNICATION, OTHER, TRAINING, UPDATES, LineSamples
from truelap.watching.journal_writer import JournalWriter
from truelap.watching.outliers import host_time
from truelap.watching.steps import Step

_STEPS_BEFORE = 3  # steps before the first window, since they include start-up
_EVENTS_FROM_STEP = 6  # if CUPTI is not attached by this step, the first window uses events alone
_FIRST_WINDOW = 3  # steps; few, so that a short run keeps most of its steps untraced
_LATER_WINDOW = 8  # steps in each later window
_LONGEST_WINDOW = 33  # steps of any kind, even if the window still lacks an optimizer's update
_MOST_MOMENTS = 20_000  # phase changes in a window, since each holds an event
_IDLE_WAIT = 1e-4  # seconds to let the last kernel finish, when asking whether the GPU is idle
_MOST_IDLE_WAITS = 20  # for each window; after that the GPU is taken to be busy, and not waited for
# Each window costs time, and each detaching 0.6 MB, so the pause between windows is the longer of:
_PAUSE_PER_COST = 200  # times what the windows have cost so far, which keeps that cost small
_PAUSE_PER_AGE = 4  # times the run's length so far, which makes windows ever rarer
_PAUSE_AFTER_A_CHANGE = 100  # times their cost, once what the last window saw no longer holds
_OTHER_SPEED = 1.3  # a ratio of step times that shows this
_LASTING = 3  # readings in a row, so that a checkpoint does not


class TraceWindows:
    def __init__(self, gpu: Follower, journal: JournalWriter, may_wait: Callable[[], bool]) -> None:
        self._gpu, self._probe, self._journal, self._now = gpu, gpu.probe, journal, gpu.now
        self._may_wait = may_wait
        self.samples: LineSamples | None = None  # a list for `LineSampler` while a window is open
        self.step_length = math.inf  # the host's, while a window is open
        self._attached = self._tracing = self._unavailable = self._wanted = False
        self._moments: list[Moment] = []
        self._steps: list[Step] = []
        self._kept_samples: LineSamples = []  # of a closed window, until the GPU has finished it
        self._kind, self._windows, self._idle_checks = "", 0, 0
        self._began, self._cost, self._due = gpu.now(), 0.0, 0.0
        self._read_at, self._speed, self._times_other = 0.0, 0.0, 0

    def attach(self) -> None:
        self._wanted = True
        if self._may_wait() and not self._unavailable:
            self._attached = self._try(self._probe.attach)

    @property
    def needs_phases(self) -> bool:
        """Whether `change_phase` has work: a window is open, or CUPTI is to attach or detach."""
        return self.samples is not None or self._attached != self._wanted

    @property
    def wants_samples(self) -> bool:
        """True in a window and a little before it, since the sampler may be in a long sleep."""
        return self.samples is not None or (self._attached and self._wanted and not self._moments)

    def change_phase(self, now: float, step: Step, old: int, phase: int) -> None:
        if self.samples is not None:
            self._note(now, step, phase)
        elif self._attached != self._wanted and old == OTHER and self._may_toggle(phase):
            step.traced = True
            (self.attach if self._wanted else self._detach)()
            self._cost += self._now() - now

    def relabel(self, phase: int) -> None:
        if self.samples is not None and self._moments:
            self._moments[-1] = self._moments[-1]._replace(phase=phase)

    def change_step(self, now: float, ended: Step, new: Step, phase: int, main: str) -> None:
        """`main` is the kind of step that the report will be about."""
        if (now < self._due and main == self._kind) or self._probe.capturing():
            return
        if main != self._kind:
            self._kind, self._windows, self._due = main, 0, 0.0
        if self.samples is not None:
            self._note(now, new, phase)
            self._steps.append(ended)
            if self._is_enough():
                self._kept_samples, self.samples = self.samples, None
        elif self._moments:
            if self._probe.reached(self._moments[-1].mark):
                self._read()
                new.traced = True
        elif ended.kind == main and ended.number + 1 >= _STEPS_BEFORE and now >= self._due:
            self._wanted = True
            events_only = self._unavailable or ended.number >= _EVENTS_FROM_STEP
            if self._attached or (events_only and not self._windows):
                self.step_length = host_time(ended.sums)
                self._open(new, phase)
        if self._moments or (self._attached and not self._windows):
            new.traced = True

    def note_speed(self, step: float) -> None:
        """Bring the next window forward if steps are no longer as they were after the last one."""
        self._speed = self._speed or step
        is_other = max(step / self._speed, self._speed / step) > _OTHER_SPEED
        self._times_other = self._times_other + 1 if is_other else 0
        if self._times_other >= _LASTING:
            self._due = min(self._due, self._read_at + _PAUSE_AFTER_A_CHANGE * self._cost)

    def use_only_events(self) -> None:
        self._unavailable = True

    def yield_to_profiler(self) -> None:
        """Leave CUPTI to the program's own profiler for the rest of the run."""
        self._probe.abandon_trace()
        if self._attached and self._may_wait():
            self._detach()
        self._tracing = False
        self._give_up(Unavailable("another profiler is using CUPTI", "Watch without the profiler."))

    def finish(self, caught_up: bool) -> None:
        try:
            self._note_peak_memory()
            if caught_up and self._steps:
                self._kept_samples, self.samples = self.samples or self._kept_samples, None
                self._read()
        finally:
            self.samples = None
            self._probe.abandon_trace()
        if caught_up and self._attached and self._may_wait():
            self._detach()

    def _open(self, step: Step, phase: int) -> None:
        self._tracing = self._attached and self._try(self._probe.start_trace)
        self.samples = []
        self._note(self._now(), step, phase)

    def _note(self, now: float, step: Step, phase: int) -> None:
        if mark := self._gpu.mark(self._gpu.stream):
            self._moments.append(Moment(now, step, phase, mark))
            if self._tracing:
                self._probe.note_time()
        if len(self._moments) > _MOST_MOMENTS:  # a step that never ends
            self._kept_samples, self.samples = self.samples or [], None
            self._probe.abandon_trace()
            self._tracing = False

    def _is_enough(self) -> bool:
        steps = [step for step in self._steps if step.kind == self._kind]
        updates = self._kind == TRAINING and has_optimizer()
        whole = not updates or any(step.sums[UPDATES] for step in steps)
        wanted = _LATER_WINDOW if self._windows else _FIRST_WINDOW
        return (whole and len(steps) >= wanted) or len(self._steps) >= _LONGEST_WINDOW

    def _read(self) -> None:
        began, found = self._now(), None
        steps = [step for step in self._steps if step.kind == self._kind]
        if self._tracing:
            self._tracing = False
            try:
                trace = self._probe.stop_trace()
                found = attribution.from_trace(steps, self._moments, trace, self._kept_samples)
                if not self._windows:
                    self._journal.write(attribution.for_timeline(self._kind, self._moments, trace))
            except Unavailable as reason:
                self._give_up(reason)
        for entry in found or attribution.from_events(steps, self._moments, self._probe.between):
            self._journal.write(entry)
        self._note_peak_memory()  # here too, in case the program is killed or resets the figure
        self._moments, self._steps, self._kept_samples, self._wanted = [], [], [], False
        self._windows, self._idle_checks = self._windows + 1, 0
        now = self._now()
        self._cost += now - began
        self._read_at, self._speed, self._times_other = now, 0.0, 0
        self.step_length = math.inf
        self._due = now + max(_PAUSE_PER_COST * self._cost, _PAUSE_PER_AGE * (now - self._began))

    def _note_peak_memory(self) -> None:
        if torch := pytorch.gpu_started():
            facts = self._journal.facts
            # An allocator that the program has plugged in keeps no statistics.
            with tolerating("reading the peak of GPU memory", RuntimeError):
                peak = torch.cuda.max_memory_allocated(self._probe.device)
                facts.peak_memory = max(peak, facts.peak_memory or 0) or None

    def _may_toggle(self, phase: int) -> bool:
        if self._unavailable or phase == COMMUNICATION or not self._may_wait():
            return False
        self._idle_checks += 1
        # Even a GPU that is mostly idle may still be running the kernel that was launched last.
        patience = _IDLE_WAIT if self._idle_checks <= _MOST_IDLE_WAITS else 0.0
        return not self._probe.capturing() and self._probe.idle(self._gpu.stream, patience)

    def _detach(self) -> None:
        self._attached = False
        self._journal.facts.still_attached = self._probe.detach()

    def _try(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Unavailable as reason:
            self._give_up(reason)
        return not self._unavailable

    def _give_up(self, reason: Unavailable) -> None:
        log("GPU work cannot be traced", reason)
        self._unavailable, self._attached = True, False
        self._journal.facts.untraced = (str(reason), reason.remedy)
