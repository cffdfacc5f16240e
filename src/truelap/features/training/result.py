"""The result of `watch` and `truelap run`."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.core.estimate import Estimate
from truelap.core.units import Word
from truelap.results.base import Result
from truelap.results.verdicts import Bound
from truelap.trace.kernel_table import Kernel
from truelap.trace.timeline import Timeline

TRAINING_STEP, INFERENCE_STEP, BATCH = "training step", "inference step", "batch"
STEPS_KEY = ""  # the key of the steps in `Rank.timed`, whose other keys are names of laps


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


START_UP = (Aside.BEFORE, Aside.FIRST, Aside.WARM_UP)
SLOWER_STEPS = (Aside.WARM_UP, Aside.EPOCH_STARTS, Aside.SLOW_STEPS)
RECURRING = (*SLOWER_STEPS[1:], Aside.VALIDATION, Aside.INFERENCE, Aside.BETWEEN_EPOCHS)


@dataclass(frozen=True)
class Apart:
    """A group of steps that the steady step leaves out, such as warm-up or validation."""

    count: int
    time: float
    """Seconds for the whole group."""
    line: str | None = None
    """The line of the loop that took most of that time, if one did."""
    phase: str | None = None
    """The phase that took most of that time, if one did."""


@dataclass(frozen=True)
class RunCause:
    """Something that takes a part of a run's time."""

    name: str
    """A verdict such as "data-bound", or the code of a finding such as "recompiling"."""
    verdict: Bound
    time: float
    """Its seconds in the whole run."""
    share: float
    """Its share of the run's time, without start-up and whatever else comes only once."""
    gain: float | None
    """The largest speed-up of the run that removing it could give."""
    outside: str | None = None
    """The key of `Run.apart` that has much of that time, if the steady steps do not have it."""


@dataclass(frozen=True)
class Segment:
    """A stretch of steps of even speed."""

    first_step: int
    """Counted from 0."""
    steps: int
    step: float
    """The mean seconds of its steady steps, which `phases` add up to."""
    phases: dict[str, float]
    workers: int = 0
    samples: float | None = None
    """The mean batch size."""
    host_changed: bool = False
    """Whether a change in the host's own speed explains why it differs from the one before."""

    def holds(self, step: int) -> bool:
        return self.first_step <= step < self.first_step + self.steps


@dataclass(frozen=True)
class Generation:
    """A language model's speed. A prompt is a batch of sequences that are generated together."""

    prompts: int
    tokens: int
    """In a sequence, summed over the prompts."""
    first_token: float
    """Mean seconds from a prompt's call until the call that gets its first token."""
    per_token: float
    """Mean seconds from one later call to the next."""
    tokens_per_second: float
    """While decoding, over all sequences of a batch."""
    bytes_per_second: float | None = None
    """The rate at which decoding reads the model's weights from the GPU's memory."""
    bandwidth_share: float | None = None
    """That rate, as a share of the bandwidth that this GPU was measured to reach."""


@dataclass(frozen=True)
class Line:
    place: str
    """The file's name, the line's number and its text."""
    inside: str | None
    """The line, in a function that this one calls, that took much of the time, if one did."""
    phase: str
    time: float
    """Seconds in a steady step."""
    waits: bool = False
    """Whether the line waits for the GPU, which is then doing work that was queued earlier."""
    location: str = ""
    """The file's name and the line's number alone."""


@dataclass(frozen=True)
class Device:
    """What the GPU does in a steady step."""

    phases: dict[str, float]
    """The GPU's seconds for the work that each phase launches."""
    busy: float | None
    """Seconds with any work. None without a trace; `phases` then includes gaps between kernels."""
    launches: float | None = None
    waits: dict[str, float] = field(default_factory=dict)
    """How long the host waits for the GPU in each phase."""
    exposed: float = 0.0
    """Seconds of communication that no other GPU work overlaps."""


@dataclass(frozen=True)
class Timed:
    """A rank's steady steps, or its passes through a lap after the first."""

    count: int
    mean: float
    own: Estimate
    """A step without its communication. Each sample is the mean of a tenth of the run."""
    blocked: float
    """Mean seconds a step in collectives, with the wait for other ranks."""
    first: float
    blocked_by_step: dict[str, float] = field(default_factory=dict)
    """The same as `blocked` for each of the early steps, by its number."""
    duties: float = 0.0
    """Seconds of extra work of the rank's own in slow steps, validation and between epochs."""
    held_up: float = 0.0
    """Extra seconds of waiting for other ranks in slow steps, validation and between epochs."""


@dataclass(frozen=True)
class LastSeen:
    """A rank's last heartbeat: its counts, the seconds since they changed, and its line."""

    collectives: int
    steps: int
    communicating: bool
    stalled: float
    line: str | None


@dataclass(frozen=True)
class Rank:
    """A process as part of a job. `job`, `node` and `card` (its GPU) are anonymous hashes."""

    number: int
    size: int
    job: str
    node: str
    card: str | None = None
    cpus: tuple[int, ...] = ()
    cores: float | None = None
    threads: int | None = None
    timed: dict[str, Timed] = field(default_factory=dict)
    """The times of each lap by its name, and those of the steps under `STEPS_KEY`."""
    process_start: float | None = None
    group_setup: float | None = None
    status: int | None = None
    """The exit status if it is known, negative for a signal."""
    lost_peer: str | None = None
    """How a collective failed, if one did: "timeout", or "closed" by the other rank."""
    progress: LastSeen | None = None
    in_group: tuple[float, ...] = ()
    """When it joined its process group and when it was last seen, in seconds since 1970."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Run(Result):
    """A program's steps, in seconds."""

    kind: ClassVar[str] = "run"
    steps: int
    """The number of steps, steady or not. Validation does not count."""
    updates: int
    """Steps in which an optimizer stepped."""
    unit: str
    step: Estimate | None
    """The steady step. Its mean is what `phases` add up to."""
    phases: dict[str, float]
    verdict: Bound
    gain: float | None
    """The largest speed-up of the run that removing the verdict's cause could give."""
    hardware: str
    device: Device | None = None
    samples: float | None = None
    """The mean batch size."""
    apart: dict[str, Apart] = field(default_factory=dict)
    """The parts of the run that are not steady steps, by the names in `Aside`."""
    lines: tuple[Line, ...] = ()
    stages: dict[str, float] = field(default_factory=dict)
    """Seconds for a sample in each stage of the data pipeline."""
    workers: int | None = None
    laps: dict[str, Estimate] = field(default_factory=dict)
    device_laps: dict[str, Estimate] = field(default_factory=dict)
    """Each lap on the GPU's clock, between events at its start and its end."""
    lap_counts: dict[str, int] = field(default_factory=dict)
    history: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """Each phase's mean over up to 100 successive stretches of the steady steps."""
    methods: dict[str, str] = field(default_factory=dict)
    ended: str | None = None
    """How the program ended; None if it ended normally."""
    hit_step_limit: bool = False
    """Whether `--steps` ended the program."""
    has_loader: bool = True
    """Without a DataLoader, time spent on loading data may be in "other"."""
    stages_explain_wait: bool = True
    """False if the loop waits for data far longer than `stages` account for."""
    rank: Rank | None = None
    timeline: Timeline | None = None
    """The phases and GPU work of the first steps."""
    kernels: tuple[Kernel, ...] = ()
    """Those that take longest in the traced steps, with their count and time in a step."""
    peak_memory: int | None = None
    """The most bytes that PyTorch's tensors have held on the GPU since the process began."""
    of_script: bool = False
    """Whether it is from `truelap run`, and not from `watch`."""
    causes: tuple[RunCause, ...] = ()
    """Where the run's time goes. The verdict is about the first, which has most to gain."""
    segments: tuple[Segment, ...] = ()
    generation: Generation | None = None
    steady: Apart | None = None
    """The steady steps together. With `apart` and `after_loop`, they make up the whole run."""
    after_loop: float | None = None
    """Seconds from the last step's last PyTorch call until watching ended; None after a kill."""
    crashed: bool = False
    """Whether the program failed. Ctrl-C and `--steps` are no failures."""
    running: bool = False
    """Whether the program was still running when this was saved."""
    stalled: float | None = None
    """In a running program, the seconds since its last step, if those are far more than usual."""
    remedies: tuple[str, ...] = ()
    """Those that `--apply` has run the program with."""

    @property
    def warm_steps(self) -> int:
        """The number of steps after start-up."""
        cold = (self.apart[name].count for name in START_UP[1:] if name in self.apart)
        return max(1, self.steps - sum(cold))

    def excess(self, aside: str, step: float) -> float:
        """The seconds in one entry of `apart`, beyond what as many steps of length `step` take."""
        apart = self.apart[aside]
        return apart.time - (apart.count * step if aside in SLOWER_STEPS else 0.0)

    def whole_laps(self) -> dict[str, Estimate]:
        """Each lap's time on the host's clock or on the GPU's, whichever is longer."""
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
