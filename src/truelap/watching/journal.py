"""The entries that watching records. They are only appended, so they outlive a killed program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from truelap.introspect.holders import Holder
from truelap.introspect.vitals import Vitals
from truelap.system.rank_identity import Identity
from truelap.trace.model import Trace
from truelap.trace.timeline import Span

PHASES = ("data", "transfer", "forward", "backward", "communication", "optimizer", "other")
DATA, TRANSFER, FORWARD, BACKWARD, COMMUNICATION, OPTIMIZER, OTHER = range(len(PHASES))
# The sums of a step have a column for the seconds of each phase, and then these. GPU_LENGTH is the
# step's seconds between CUDA events, GPU_TIMED is 1 if that is known, and BLOCKED is the part of it
# spent in collectives. RAN and QUEUED are the seconds for which the loop's thread had a core and
# waited for one. SAMPLES is the batch's size, and UPDATES is 1 if an optimizer stepped. NEW_SHAPE
# is 1 if a model on a GPU got input of a shape not seen before, and RETRIED if the allocator had to
# empty its cache. In validation, AFTER_MODEL is the part of GPU_LENGTH after the last model call.
COLUMNS = 17
GPU_LENGTH, GPU_TIMED, BLOCKED, RAN, QUEUED, SAMPLES, UPDATES = range(len(PHASES), 14)
NEW_SHAPE, RETRIED, AFTER_MODEL = range(14, COLUMNS)

# The kinds of step. No model is called in LOADING, which only fetches, or BETWEEN two epochs.
TRAINING, EVALUATION, LOADING, BETWEEN, LAP = "training", "evaluation", "loading", "between", "lap"
# Labels, which say why a step may not be a steady one.
EPOCH_START, CUT_SHORT, TRACED, SLOW = "epoch start", "cut short", "traced", "slow"
NO_BACKWARD = "undifferentiated"  # gradients on, before any training: inference or a trial call
PRELOADED = "preloaded"  # its batch was fetched before the loop began
# Rows of other things than steps: laps that tracing has slowed, and tokens with their labels.
TRACED_LAP, TOKEN, FIRST_TOKEN, NEXT_TOKEN = "traced lap", "token", "first token", "next token"
NOT_STEPS = (LAP, TRACED_LAP, TOKEN)

# The seconds of each overhead, such as compiling, and how often it came; by its name and phase.
Overheads = Mapping[tuple[str, int], tuple[float, int]]
SourceLine = tuple[str, int]  # a file and a line number


class Place(NamedTuple):
    """The source lines at which a sample found the loop's thread."""

    line: SourceLine  # the line of the loop itself
    callee: str  # the user's function that this line was calling, if any
    inner: SourceLine | None  # the innermost line of that call: the user's, or else a library's
    iterating: bool  # whether `line` is the loop's own `for`
    phase: int = OTHER


LineSamples = list[tuple[float, Place]]  # each with the host's time at which it was taken


class StepSums(NamedTuple):
    """A row of the journal: the sums over some steps of one kind, or passes through one lap."""

    kind: str
    label: str  # why the steps are not steady ones, or ""; for a lap, its name
    first: int  # the number of the first step
    steps: int
    sums: Sequence[float]  # by column
    places: Mapping[Place, float]  # the seconds that were sampled at each line
    overheads: Overheads = MappingProxyType({})


def added_overheads(first: Overheads, second: Overheads) -> Overheads:
    total = dict(first)
    for key, (seconds, count) in second.items():
        earlier = total.get(key, (0.0, 0))
        total[key] = earlier[0] + seconds, earlier[1] + count
    return total


class KernelSums(NamedTuple):
    """One step's launches of a kernel, copy or memset on one stream."""

    kind: str
    symbol: str  # demangled only in the analysis, so that the program does not wait for that
    device: str
    stream: int
    launches: int
    seconds: float


class GpuStep(NamedTuple):
    """What the GPU did for one step, in seconds."""

    kind: str
    number: int
    sums: Sequence[float]  # the step's own, by column
    device: Sequence[float]  # the GPU's time for the work that each phase launched
    busy: float | None = None  # None if `device` is from events, with the gaps between kernels
    exposed: float = 0.0  # communication that no other GPU work overlapped
    launches: int = 0
    waits: Sequence[float] = ()  # the host's waits for the GPU, by phase
    waiting: Sequence[tuple[int, Place, float]] = ()  # the phase, line and length of sampled waits
    kernels: Sequence[KernelSums] = ()  # those that took longest
    planning: float = 0.0  # the host's time in cuDNN's search and planning for new shapes
    allocating: float = 0.0  # the host's time in taking memory from the driver and giving it back


class FirstSteps(NamedTuple):
    """The host's side of a run's first steps, for the timeline."""

    rows: dict[str, list[Span]]
    epoch: float  # added to the spans' times, it gives seconds since 1970


class TracedSteps(NamedTuple):
    """The GPU's side of the first traced steps of one kind, for the timeline."""

    kind: str
    trace: Trace
    launches: int  # in those steps, before the trace was cut to its limit


class Setting(NamedTuple):
    """A loader's setting, which holds from a step on."""

    step: int
    workers: int
    batch_size: int


class Loaders(NamedTuple):
    """The DataLoaders that feed one kind of step. A later entry replaces an earlier one."""

    kind: str
    workers: Mapping[int, int]  # each loader's number of workers, by the id of its dataset
    zipped: int = 0  # how many loaders every step reads side by side; 0 until that is known
    settings: tuple[Setting, ...] = ()


class StageTimes(NamedTuple):
    """The timed batches of one dataset so far. A later entry replaces an earlier one."""

    dataset: int  # its id
    first_batches: bool  # each worker's first batch is kept separate, as it pays for start-up
    batches: int
    samples: int
    cpu: float  # CPU seconds of the thread that loaded them
    seconds: dict[str, float]  # by stage
    shortest: dict[str, float]  # the least that each stage took for a batch
    untimed: int = 0  # further batches, which were timed only as a whole and not by stage
    untimed_samples: int = 0
    untimed_seconds: float = 0.0


class Leak(NamedTuple):
    """What was found when the process's memory had grown."""

    host_limit: int  # the bytes that the process can have in all
    holder: Holder | None


class Heartbeat(NamedTuple):
    identity: Identity
    started: float
    collectives: int  # how many the rank has begun; -1 before it asks to join a group
    steps: int
    communicating: bool
    stalled: float  # seconds since `collectives` or `steps` changed
    place: Place | None


@dataclass(slots=True)
class ProcessFacts:
    """What is known of a watched process besides its steps. `_at` times are `time.monotonic`."""

    script: str = ""
    started_at: float = 0.0
    first_step_at: float = 0.0
    first_lap_at: float = 0.0
    first_steps: FirstSteps | None = None
    # The machine.
    environment: dict[str, Any] | None = None
    cores: float | None = None
    cpus: tuple[int, ...] = ()
    threads: int | None = None
    gpus: dict[str, dict[str, Any]] | None = None
    gpu_uuid: str | None = None
    other_accelerator: str | None = None
    peak_memory: int | None = None  # bytes, by PyTorch's allocator
    elapsed: float | None = None  # seconds from the first step's start until watching ended
    # What slows the program.
    failed_guard: str | None = None  # of torch.compile
    debug_modes: dict[str, str] | None = None  # how to turn each off
    cudnn_searches: bool = False  # `cudnn.benchmark`
    leak: Leak | None = None
    bytes_for_a_token: int | None = None
    bandwidth: float | None = None  # of the GPU's memory, in bytes a second
    # What limits the watching.
    fault: str | None = None  # the error in truelap that ended the watching
    missing_hooks: tuple[str, ...] = ()
    untraced: tuple[str, str] | None = None  # why CUPTI could not trace, and the remedy
    still_attached: str | None = None  # why CUPTI could not be detached
    reads_ahead: bool = False  # whether the loop uses `prefetch`
    replays_graphs: bool = False
    ignored_step_limit: bool = False
    # The process as a rank of a job.
    rank: Identity | None = None
    group_setup: float | None = None  # seconds in init_process_group
    group_ready_at: float = 0.0
    epoch: float = 0.0  # added to an `_at` time, it gives seconds since 1970
    lost_peer: str | None = None  # "timeout" or "closed", if a collective failed
    # What the parent process adds.
    pid: int = 0
    heartbeat: Heartbeat | None = None
    status: int | None = None
    stopped: bool = False  # by --steps
    silent: float = 0.0  # seconds since its journal was last written


class Fact(NamedTuple):
    """A change to one field of `ProcessFacts`. Only `JournalledFacts` makes these."""

    name: str
    value: Any


Entry = StepSums | GpuStep | StageTimes | TracedSteps | Loaders | Vitals | Fact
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
    vitals: list[Vitals] = field(default_factory=list)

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
            case Vitals():
                self.vitals.append(entry)
            case Fact():
                setattr(self.facts, *entry)
