"""What a trial's process is told to do, and what it reports."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from truelap.features.optimization.remedy import Survey
from truelap.features.optimization.result import Advice
from truelap.features.optimization.trials.libraries import Libraries


@dataclass(frozen=True)
class Order:
    remedies: tuple[str, ...] = ()
    models: tuple[str, ...] | None = None  # the classes that remedies may wrap; None for all
    checks: bool = True  # whether to record the first steps, for the proof
    window: float = 0.0  # about the seconds of steady steps to time after those; 0 for none
    too_slow: float = math.inf  # seconds a step, above which a few steps' time will do
    most_calls: float = math.inf  # that the original has shown to work, as a schedule may end
    surveys: bool = False
    diagnoses: bool = False
    nudge: float = 0.0  # the share by which to move each weight and input
    other_masks: bool = False  # whether to draw other random numbers, from the first step on
    without_dropout: bool = False
    new_values: bool = True  # whether a callable also gets other values than the given ones
    tokens: dict[int, Any] = field(default_factory=dict)  # to force on generation, by their number


@dataclass
class Measured:
    steps: list[Any] = field(default_factory=list)  # the sketches of each of the first steps
    unreadable: list[str] = field(default_factory=list)  # what could not be sketched
    count: int = 0  # all steps that ran
    steps_needed: int = 0  # for a time
    is_complete: bool = False  # whether the trial ended the program, and not the program itself
    step: float | None = None  # mean seconds; None if there were too few steady steps
    compiling: float = 0.0  # seconds
    stepping: float = 0.0  # seconds from its first step to its last
    overhead: float = 0.0  # seconds that the next trial will probably take besides its steps
    surveying: float = 0.0  # seconds that the survey's profiler took to load, unlike in other runs
    memory: int | None = None  # the most bytes at a time
    tokens: dict[int, Any] = field(default_factory=dict)
    generators: object = None  # the states of Python's and NumPy's, as the first step began
    survey: Survey | None = None
    libraries: Libraries | None = None
    causes: dict[str, float] = field(default_factory=dict)
    advice: tuple[Advice, ...] = ()
    environment: dict[str, Any] = field(default_factory=dict)


class TrialFailed(Exception):
    """`reason` is one line; `evidence` is a traceback or the program's last output."""

    def __init__(self, reason: str, evidence: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.evidence = reason, evidence


class TrialRanOut(TrialFailed):
    """It was stopped at its time limit."""


class CallRaised(TrialFailed):
    """A callable raised or crashed, which it may not do on the values that it was given."""


RunTrial = Callable[[Order, float], Measured]  # takes the most seconds to wait
