"""The result of `watch` and `truelap run`."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.core.estimate import Estimate
from truelap.core.units import Word
from truelap.results.base import Result
from truelap.results.verdicts import Bound
from truelap.trace.timeline import Timeline

TRAINING_STEP, INFERENCE_STEP, BATCH = "training step", "inference step", "batch"


STEPS_KEY = ""
"""The key of the steps among a rank's laps."""


class Aside(Word):
    """The keys of `Run.apart`: the parts of a run that are not steady steps, in order."""

    BEFORE = "before the loop"
    FIRST = "first step"
    WARM_UP = "warm-up"
    TRACED = "while tracing"
    EPOCH_STARTS = "epoch starts"
    SLOW_STEPS = "slow steps"
    LAST = "last step"
    UNFINISHED_STEP = "unfinished step"
    UNFINISHED = "unfinished fetch"
    VALIDATION = "validation"
    INFERENCE = "inference calls"
    BETWEEN_EPOCHS = "between epochs"


_SLOWER_STEPS = (Aside.WARM_UP, Aside.EPOCH_STARTS, Aside.SLOW_STEPS)
RECURRING = (*_SLOWER_STEPS[1:], Aside.VALIDATION, Aside.INFERENCE, Aside.BETWEEN_EPOCHS)


@dataclass(frozen=True)
class Apart:
    """Steps that the steady step leaves out."""

    count: int
    time: float
    """Of them all."""
    line: str | None = None
    """Where most of their time went, if to one line of the loop."""
    phase: str | None = None
    """And if to one phase."""


@dataclass(frozen=True)
class Line:
    place: str
    """The file's name, the line's number and its text."""
    inside: str | None
    """The line beneath it that took much of the time, if one did."""
    phase: str
    time: float
    """A steady step's share."""
    waits: bool = False
    """Whether it waits for the GPU, which is then doing work that was queued earlier."""
    location: str = ""
    """The file's name and the line's number alone."""


@dataclass(frozen=True)
class Device:
    """What the GPU does in a steady step."""

    phases: dict[str, float]
    """Its time for the work that each phase launches."""
    busy: float | None
    """None if it was not traced. `phases` then includes the gaps between kernels."""
    launches: float | None = None
    waits: dict[str, float] = field(default_factory=dict)
    """How long the host waits for it in each phase."""
    exposed: float = 0.0
    """Communication with no other work beside it."""


@dataclass(frozen=True)
class Timed:
    """A rank's steady steps, or its passes through a lap after the first."""

    count: int
    mean: float
    own: Estimate
    """Without communication. Each sample is the mean of a tenth of the run."""
    blocked: float
    first: float
    blocked_by_step: dict[str, float] = field(default_factory=dict)
    """For some steps, by their numbers."""
    duties: float = 0.0
    """Own time beyond the steady steps, in slow steps, validation and between epochs."""
    held_up: float = 0.0
    """Time blocked in those."""


@dataclass(frozen=True)
class LastSeen:
    """Where a rank was last seen."""

    collectives: int
    steps: int
    communicating: bool
    stalled: float
    line: str | None


@dataclass(frozen=True)
class Rank:
    """A process as part of a job. `job`, `node` and `card` are tokens, and name nothing."""

    number: int
    size: int
    job: str
    node: str
    card: str | None = None
    cpus: tuple[int, ...] = ()
    cores: float | None = None
    threads: int | None = None
    timed: dict[str, Timed] = field(default_factory=dict)
    """By lap, and the steps under ""."""
    process_start: float | None = None
    group_setup: float | None = None
    status: int | None = None
    """Its exit status if that is known, negative for a signal."""
    lost_peer: str | None = None
    """"timeout" or "closed", if a collective failed."""
    progress: LastSeen | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Run(Result):
    """A program's steps, in seconds."""

    kind: ClassVar[str] = "run"
    steps: int
    """All that were seen, steady or not. Validation does not count."""
    updates: int
    """Steps in which an optimizer stepped."""
    unit: str
    step: Estimate | None
    """The steady step. Its mean is what `phases` add up to."""
    phases: dict[str, float]
    verdict: Bound
    gain: float | None
    """The most that mending what the verdict names could speed a step up by."""
    hardware: str
    device: Device | None = None
    samples: float | None = None
    """In a step."""
    apart: dict[str, Apart] = field(default_factory=dict)
    lines: tuple[Line, ...] = ()
    stages: dict[str, float] = field(default_factory=dict)
    """Seconds for a sample in each stage of the data pipeline."""
    workers: int | None = None
    laps: dict[str, Estimate] = field(default_factory=dict)
    device_laps: dict[str, Estimate] = field(default_factory=dict)
    """From the GPU's reaching a lap's start to its reaching the end."""
    lap_counts: dict[str, int] = field(default_factory=dict)
    history: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """Each phase's mean over up to 100 successive stretches of the steady steps."""
    methods: dict[str, str] = field(default_factory=dict)
    ended: str | None = None
    """How the program ended, unless by itself and without an error."""
    hit_step_limit: bool = False
    """Whether `--steps` is what ended it."""
    has_loader: bool = True
    """Without a DataLoader, time spent on loading data may be in "other"."""
    stages_explain_wait: bool = True
    """False if the loop waits for data far longer than `stages` account for."""
    rank: Rank | None = None
    timeline: Timeline | None = None
    """The first steps."""

    def excess(self, aside: str, step: float) -> float:
        """The seconds in one entry of `apart`, beyond what as many steps of length `step` take."""
        apart = self.apart[aside]
        return apart.time - (apart.count * step if aside in _SLOWER_STEPS else 0.0)

    def whole_laps(self) -> dict[str, Estimate]:
        """Each lap on the clock, the host's or the GPU's, by which it took longer."""
        return {
            name: max(host, self.device_laps.get(name, host), key=lambda time: time.median)
            for name, host in self.laps.items()
        }

    @property
    def idle(self) -> float | None:
        """The share of a steady step in which the GPU does nothing."""
        if not (self.device and self.device.busy is not None and self.step and self.step.mean):
            return None
        return max(0.0, 1 - self.device.busy / self.step.mean)
