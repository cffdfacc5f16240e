"""Keeping each phase and lap of a run's first steps, for its timeline."""

import time
from itertools import groupby, pairwise

from truelap.trace.timeline import HOST, LAPS, MOST_SPANS, STEPS, Span
from truelap.watching.journal import PHASES, FirstSteps
from truelap.watching.steps import Step

STEPS_KEPT = 40  # steps in the timeline: enough to include the first traced ones


class FirstStepsLog:
    def __init__(self, now: float) -> None:
        self._epoch = time.time() - now
        self._moments: list[tuple[float, Step, int]] = []
        self._laps: list[Span] = []

    def note(self, now: float, step: Step, phase: int) -> None:
        moments = self._moments
        if len(moments) < MOST_SPANS and not (moments and moments[-1][1:] == (step, phase)):
            moments.append((now, step, phase))

    def relabel(self, phase: int) -> None:
        if 0 < len(self._moments) < MOST_SPANS:
            self.note(*self._moments.pop()[:2], phase)

    def note_lap(self, name: str, began: float, ended: float) -> None:
        if len(self._laps) < MOST_SPANS:
            self._laps.append(Span(name, began, ended))

    def finished(self) -> FirstSteps:
        steps, phases = [], []
        for step, own in groupby(pairwise(self._moments), key=lambda pair: pair[0][1]):
            spans = [Span(PHASES[phase], start, after[0]) for (start, _, phase), after in own]
            if step.kind:  # it has ended
                steps.append(Span(f"{step.kind} {step.number + 1}", spans[0].start, spans[-1].end))
                phases += spans
        return FirstSteps({STEPS: steps, HOST: phases, LAPS: self._laps}, self._epoch)
