"""Tracing a few steps now and then, to see what the GPU does in each phase.

Attaching and detaching CUPTI wait for the GPU, so both happen only when it is idle anyway. A GPU
that is never idle hides what an attached CUPTI adds to each launch.
"""

from collections.abc import Callable

from truelap.backends.pytorch.hookpoints import has_optimizer
from truelap.core.errors import Unavailable
from truelap.core.log import log
from truelap.watching.gpu import attribution
from truelap.watching.gpu.attribution import Moment
from truelap.watching.gpu.follower import Follower
from truelap.watching.journal import COMMUNICATION, OTHER, TRACED, TRAINING, UPDATES, Place
from truelap.watching.journal_writer import JournalWriter
from truelap.watching.steps import Step

_FIRST_STEP, _LAST_CHANCE = 3, 6
_FEWEST_STEPS, _STEPS_LATER, _MOST_STEPS = 3, 8, 33
_MOST_MOMENTS = 20_000
_LAST_KERNEL, _PATIENT_LOOKS = 1e-4, 20
# Each window costs time, and each detaching 0.6 MB, so they become ever rarer.
_PAUSE_IN_COSTS, _PAUSE_IN_AGES = 200, 4


class Windows:
    def __init__(
        self,
        gpu: Follower,
        journal: JournalWriter,
        now: Callable[[], float],
        may_wait: Callable[[], bool],
    ) -> None:
        self._gpu, self._probe, self._journal, self._now = gpu, gpu.probe, journal, now
        self._may_wait = may_wait
        self.samples: list[tuple[float, Place]] | None = None
        """While a window is open, the sampler adds where the loop's thread is."""
        self._attached = self._tracing = self._refused = self._wanted = False
        self._moments: list[Moment] = []
        self._steps: list[Step] = []
        self._seen: list[tuple[float, Place]] = []
        self._kind, self._windows, self._looks = "", 0, 0
        self._began, self._cost, self._due = now(), 0.0, 0.0

    def attach(self) -> None:
        self._wanted = True
        if self._may_wait() and not self._refused:
            self._attached = self._try(self._probe.attach)

    @property
    def attentive(self) -> bool:
        return self.samples is not None or self._attached != self._wanted

    @property
    def wants_samples(self) -> bool:
        """From a little before a window, since the sampler may be in a long sleep."""
        return self.samples is not None or (self._attached and self._wanted and not self._moments)

    def change_phase(self, now: float, step: Step, old: int, phase: int) -> None:
        if self.samples is not None:
            self._note(now, step, phase)
        elif self._attached != self._wanted and old == OTHER and self._may_change(phase):
            _disturb(step)
            (self.attach if self._wanted else self._detach)()
            self._cost += self._now() - now

    def relabel(self, phase: int) -> None:
        if self.samples is not None and self._moments:
            self._moments[-1] = self._moments[-1]._replace(phase=phase)

    def change_step(self, now: float, ended: Step, new: Step, phase: int, main: str) -> None:
        """`main` is the kind of step that the report will be about."""
        if self._probe.capturing():
            return
        if main != self._kind:
            self._kind, self._windows, self._due = main, 0, 0.0
        if self.samples is not None:
            self._note(now, new, phase)
            self._steps.append(ended)
            if self._is_enough():
                self._seen, self.samples = self.samples, None
        elif self._moments:
            if self._probe.reached(self._moments[-1].mark):
                self._read()
                _disturb(new)
        elif ended.kind == main and ended.number + 1 >= _FIRST_STEP and now >= self._due:
            self._wanted = True
            desperate = not self._windows and (self._refused or ended.number >= _LAST_CHANCE)
            if self._attached or desperate:
                self._open(new, phase)
        if self._moments or (self._attached and not self._windows):
            _disturb(new)

    def give_way(self) -> None:
        """To the program's own profiler, for good."""
        self._probe.abandon_trace()
        if self._attached and self._may_wait():
            self._detach()
        self._tracing = False
        self._refuse(Unavailable("another profiler is using CUPTI", "Watch without the profiler."))

    def finish(self, caught_up: bool) -> None:
        try:
            if caught_up and self._steps:
                self._seen, self.samples = self.samples or self._seen, None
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
            self._seen, self.samples = self.samples or [], None
            self._probe.abandon_trace()
            self._tracing = False

    def _is_enough(self) -> bool:
        steps = [step for step in self._steps if step.kind == self._kind]
        updates = self._kind == TRAINING and has_optimizer()
        whole = not updates or any(step.sums[UPDATES] for step in steps)
        wanted = _STEPS_LATER if self._windows else _FEWEST_STEPS
        return (whole and len(steps) >= wanted) or len(self._steps) >= _MOST_STEPS

    def _read(self) -> None:
        began, found = self._now(), None
        steps = [step for step in self._steps if step.kind == self._kind]
        if self._tracing:
            self._tracing = False
            try:
                trace = self._probe.stop_trace()
                found = attribution.from_trace(steps, self._moments, trace, self._seen)
                if not self._windows:
                    self._journal.write(attribution.window(self._kind, self._moments, trace))
            except Unavailable as reason:
                self._refuse(reason)
        for entry in found or attribution.from_events(steps, self._moments, self._probe.between):
            self._journal.write(entry)
        self._moments, self._steps, self._seen, self._wanted = [], [], [], False
        self._windows, self._looks = self._windows + 1, 0
        now = self._now()
        self._cost += now - began
        self._due = now + max(_PAUSE_IN_COSTS * self._cost, _PAUSE_IN_AGES * (now - self._began))

    def _may_change(self, phase: int) -> bool:
        if self._refused or phase == COMMUNICATION or not self._may_wait():
            return False
        self._looks += 1
        # Even a GPU that is mostly idle may still be running the kernel that was launched last.
        patience = _LAST_KERNEL if self._looks <= _PATIENT_LOOKS else 0.0
        return not self._probe.capturing() and self._probe.idle(self._gpu.stream, patience)

    def _detach(self) -> None:
        self._attached = False
        self._journal.facts.still_attached = self._probe.detach()

    def _try(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Unavailable as reason:
            self._refuse(reason)
        return not self._refused

    def _refuse(self, reason: Unavailable) -> None:
        log("GPU work cannot be traced", reason)
        self._refused, self._attached = True, False
        self._journal.facts.untraced = (str(reason), reason.remedy)


def _disturb(step: Step) -> None:
    step.label = step.label or TRACED
