"""What watching records: entries that are only ever appended, so a killed program leaves them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add
from typing import Any, NamedTuple

from truelap.system.rank_identity import Identity
from truelap.trace.model import Trace
from truelap.trace.timeline import Span

PHASES = ("data", "transfer", "forward", "backward", "communication", "optimizer", "other")
DATA, TRANSFER, FORWARD, BACKWARD, COMMUNICATION, OPTIMIZER, OTHER = range(len(PHASES))
# A row's sums continue with these. PACE is its length on the GPU's own timeline, which is known
# for PACED of its steps, and BLOCKED the part of that which its stream spent in communication.
COLUMNS = 14
PACE, PACED, BLOCKED, RAN, QUEUED, SAMPLES, UPDATES = range(len(PHASES), COLUMNS)

TRAINING, EVALUATION, LOADING, BETWEEN, LAP = "training", "evaluation", "loading", "between", "lap"
# Why a step may not be a steady one. A step that is UNDIFFERENTIATED had gradients on but no
# backward pass, before any training: inference, or a trial call of the model.
EPOCH_START, CUT_SHORT, TRACED, SLOW = "epoch start", "cut short", "traced", "slow"
UNDIFFERENTIATED = "undifferentiated"

SINGLE_ROWS = 1024

SourceLine = tuple[str, int]
"""A file and a line number."""


class Place(NamedTuple):
    """Where the loop's thread was."""

    line: SourceLine
    """In the loop itself."""
    callee: str
    """The user's function that was running beneath it, if any."""
    inner: SourceLine | None
    """The innermost line beneath it that is the user's, or else a library's."""
    iterating: bool
    """Whether the line is the loop's own `for`."""


class StepSums(NamedTuple):
    """The sums over `steps` steps of one kind, or passes through one lap."""

    kind: str
    label: str
    """Why the steps stand apart, if they do; a lap's name."""
    first: int
    steps: int
    sums: Sequence[float]
    places: dict[Place, float]
    """Seconds of "other" that samples found at each."""


class GpuStep(NamedTuple):
    """What the GPU did for one step. Sequences go by phase."""

    kind: str
    updated: bool
    device: Sequence[float]
    busy: float | None = None
    """None if `device` was read from events, and so includes the gaps between kernels."""
    exposed: float = 0.0
    """Communication with no other work beside it."""
    launches: int = 0
    waits: Sequence[float] = ()
    waiting: Sequence[tuple[int, Place, float]] = ()


class FirstSteps(NamedTuple):
    """The host's side of a run's first steps, for the timeline."""

    rows: dict[str, list[Span]]
    epoch: float
    """Added to the spans' times, it gives seconds since 1970."""


class TracedSteps(NamedTuple):
    """The GPU's side of the first traced steps of one kind, for the timeline."""

    kind: str
    trace: Trace
    launches: int
    """How many the steps had, before the trace was cut to its limit."""


class Loaders(NamedTuple):
    """The DataLoaders that feed one kind of step. A later entry replaces an earlier one."""

    kind: str
    workers: Mapping[int, int]
    """Each loader's number of workers, by the id of its dataset."""
    zipped: int = 0
    """How many loaders every step reads side by side; 0 until that has been seen."""


class StageTimes(NamedTuple):
    """The timed batches of one dataset so far. A later entry replaces an earlier one."""

    dataset: int
    first_batches: bool
    batches: int
    samples: int
    cpu: float
    seconds: dict[str, float]
    shortest: dict[str, float]
    """The least that each stage took for a batch."""
    untimed: int = 0
    untimed_samples: int = 0
    untimed_seconds: float = 0.0
    """Of further batches, which were timed only as a whole."""


class Beat(NamedTuple):
    identity: Identity
    started: float
    collectives: int
    """Those that it has begun; -1 before it has asked to join a group."""
    steps: int
    communicating: bool
    stalled: float
    """Seconds since the counts changed."""
    place: Place | None


@dataclass(slots=True)
class ProcessFacts:
    """What is known about a watched process beside its steps. Moments are by `time.monotonic`."""

    script: str = ""
    started_at: float = 0.0
    first_step_at: float = 0.0
    first_lap_at: float = 0.0
    ended_at: float = math.inf
    first_steps: FirstSteps | None = None
    # The machine.
    environment: dict[str, Any] | None = None
    cores: float | None = None
    cpus: tuple[int, ...] = ()
    threads: int | None = None
    gpus: dict[str, dict[str, Any]] | None = None
    gpu_uuid: str | None = None
    other_accelerator: str | None = None
    # What limits the watching.
    fault: str | None = None
    missing_hooks: tuple[str, ...] = ()
    untraced: tuple[str, str] | None = None  # the reason and the remedy
    still_attached: str | None = None  # why CUPTI could not be detached
    reads_ahead: bool = False
    replays_graphs: bool = False
    ignored_step_limit: bool = False
    # The process as a rank of a job.
    rank: Identity | None = None
    group_setup: float | None = None  # seconds in init_process_group
    group_ready_at: float = 0.0
    lost_peer: str | None = None  # "timeout" or "closed", if a collective failed
    # What the parent process adds.
    pid: int = 0
    beat: Beat | None = None
    status: int | None = None
    stopped: bool = False  # by --steps


class Fact(NamedTuple):
    """A change to one field of `ProcessFacts`. Only `JournalledFacts` makes these."""

    name: str
    value: Any


Entry = StepSums | GpuStep | StageTimes | TracedSteps | Loaders | Fact
Write = Callable[[Entry], None]


class JournalledFacts(ProcessFacts):
    """Facts that write each change to a journal."""

    def __init__(self, write: Write) -> None:
        self.__dict__["_write"] = None
        super().__init__()
        self.__dict__["_write"] = write

    def __setattr__(self, name: str, value: object) -> None:
        changed = (write := self.__dict__["_write"]) and getattr(self, name) != value
        super().__setattr__(name, value)
        if changed:
            write(Fact(name, value))


@dataclass
class Journal:
    """The entries of one process, sorted by type."""

    facts: ProcessFacts = field(default_factory=ProcessFacts)
    rows: list[StepSums] = field(default_factory=list)
    gpu_steps: list[GpuStep] = field(default_factory=list)
    stages: list[StageTimes] = field(default_factory=list)
    traced: dict[str, TracedSteps] = field(default_factory=dict)
    loaders: dict[str, Loaders] = field(default_factory=dict)

    def add(self, entry: Entry) -> None:
        match entry:
            case StepSums():
                self.rows.append(entry)
            case GpuStep():
                self.gpu_steps.append(entry)
            case StageTimes():
                self.stages.append(entry)
            case TracedSteps():
                self.traced[entry.kind] = entry
            case Loaders():
                self.loaders[entry.kind] = entry
            case Fact():
                setattr(self.facts, *entry)


class SumsWriter:
    """The first steps get a row each. Later rows grow, so a billion steps need 8,000."""

    def __init__(self, kind: str, label: str, write: Write) -> None:
        self._kind, self._label, self._write = kind, label, write
        self._first, self._steps = 0, 0
        self._sums: Sequence[float] = ()
        self._places: dict[Place, float] = {}
        self.count = 0

    def add(self, number: int, sums: Sequence[float], places: Mapping[Place, float]) -> None:
        if self._steps:
            self._sums = list(map(add, self._sums, sums))
            for place, seconds in places.items():
                self._places[place] = self._places.get(place, 0.0) + seconds
        else:
            self._first, self._sums, self._places = number, sums, dict(places)
        self._steps += 1
        self.count += 1
        if self._steps >= 2 * self.count // (SINGLE_ROWS + 1):
            self.flush()

    def flush(self) -> None:
        steps, self._steps = self._steps, 0
        if steps:
            self._write(
                StepSums(self._kind, self._label, self._first, steps, self._sums, self._places)
            )
