"""The result of `profile`."""

import re
from dataclasses import dataclass, field
from typing import ClassVar

from truelap.core.estimate import Estimate
from truelap.results import findings
from truelap.results.base import Result
from truelap.results.verdicts import Bound
from truelap.trace.cells import DATA
from truelap.trace.kernel_table import Kernel
from truelap.trace.timeline import Timeline

_MATRICES = re.compile(r"aten::\w*(mm$|mv$|convolution|attention)")


@dataclass(frozen=True)
class Cost:
    """What a module, operator or line costs in one call or step. Times are seconds."""

    time: float = 0.0
    """`forward` plus `backward`, on the profile's clock."""
    forward: float = 0.0
    """All that is not in a backward pass."""
    backward: float = 0.0
    host: float = 0.0
    """The host's own time, without `wait`."""
    wait: float = 0.0
    """Time in which the host waited here for the GPU, mostly for work that was queued earlier."""
    calls: float = 0
    flops: float | None = None
    """Of matrix products, convolutions and attention. None if they were not counted."""
    of_ceiling: float | None = None
    """The share of the GPU's ceiling that `flops` in `time` reach."""
    saved_bytes: int | None = None
    """Of the tensors that it keeps for the backward pass. None if they were not counted."""
    kernels: dict[str, float] = field(default_factory=dict)
    """The seconds of its longest kernels."""
    about: str = ""
    """A module's class, a line's text, or the type and shapes of an operator's longest case."""
    unsplit: float = 0.0
    """The part of `time` in fused kernels or CUDA graphs that may hold the work of its children."""
    idle: float | None = None
    """From a trace: the time in which the GPU was idle while the host was here."""


@dataclass(frozen=True)
class LongestWait:
    """The longest that any rank waited at one collective."""

    seconds: float
    for_rank: int
    phase: str
    """In which the collective was launched."""


@dataclass(frozen=True)
class Collectives:
    """A step's communication, in seconds. Both pairs of figures add up to about the same."""

    exposed: float
    """In which nothing else runs on the GPU or, on a CPU, in the step's thread."""
    hidden: float
    transfer: float | None = None
    """Each collective's time on the rank where it is shortest. None without several ranks."""
    waiting: float | None = None
    """The rest of their time, on the mean rank."""
    longest: LongestWait | None = None


@dataclass(frozen=True)
class TracedRank:
    """One rank's mean step, in seconds."""

    rank: int
    step: float
    total: float
    """On the profile's clock."""
    exposed: float
    """Its time in collectives while nothing else ran."""
    waiting: float
    """Its time in collectives before the last rank arrived."""
    last_at: int
    """The number of collectives, in all steps, at which it was the last to arrive."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(Result):
    kind: ClassVar[str] = "profile"
    clock: str
    """"device" for time in which a GPU is busy, or "host"."""
    total: float
    """Seconds a call or step, on that clock."""
    unattributed: float
    step: Estimate | None
    """The wall time of a call or step: undisturbed, or as traced. None if it ran out of memory."""
    steps: int
    """How many were profiled."""
    verdict: Bound
    hardware: str
    modules: dict[str, Cost] = field(default_factory=dict)
    """By the names of `named_modules`, children included. A lone model itself is ""."""
    parts: dict[str, Cost] = field(default_factory=dict)
    """What is in no module: "loss", "optimizer", "data" and "outside modules"."""
    laps: dict[str, Cost] = field(default_factory=dict)
    operators: dict[str, Cost] = field(default_factory=dict)
    shapes: dict[str, Cost] = field(default_factory=dict)
    """The longest operators again, by their type and the shapes of their inputs."""
    lines: dict[str, Cost] = field(default_factory=dict)
    kernels: dict[str, Cost] = field(default_factory=dict)
    limits: dict[str, tuple[Kernel, ...]] = field(default_factory=dict)
    """With `explain`: each operator's longest kernels, with what limits them."""
    memory: dict[str, int | None] = field(default_factory=dict)
    """Bytes at the peak: "weights", "gradients", "optimizer", "activations", "other", "peak"."""
    methods: dict[str, str] = field(default_factory=dict)
    """Why a part is missing or partial, under its name, such as "device", "flops" or "memory"."""
    timeline: Timeline | None = None
    # The rest is known only of the traces that torch.profiler has saved.
    traces: int = 0
    """How many files were read."""
    phases: dict[str, Cost] = field(default_factory=dict)
    """"data", "forward", "backward", "optimizer", "communication", "compiling" and "other"."""
    idle: float | None = None
    """Seconds a step in which no GPU worked."""
    communication: Collectives | None = None
    ranks: tuple[TracedRank, ...] = ()
    """If there are several. All other figures are then means over them."""
    straggler: int | None = None
    """The rank that the others wait for."""
    straggler_phase: str | None = None
    """The phase that makes it late, if one does."""

    @property
    def ok(self) -> bool:
        return not findings.out_of_memory.among(self.findings)

    @property
    def usual_step(self) -> float:
        """The seconds of the step that the rows describe. Those of a trace are means."""
        return 0.0 if not self.step else self.step.mean if self.traces else self.step.median

    @property
    def busy_share(self) -> float:
        busy = self.total if self.idle is None else self.usual_step - self.idle
        return min(1.0, busy / self.usual_step) if self.usual_step else 0.0

    @property
    def data_wait(self) -> float:
        """The seconds of fetching data; of those, only the GPU's idle ones if they are known."""
        data = self.parts.get(DATA, Cost())
        return data.host if data.idle is None else data.idle

    @property
    def matrix_operators(self) -> list[Cost]:
        """Matrix products, convolutions and attention; by their names if FLOPs were not counted."""
        return [
            cost
            for name, cost in self.operators.items()
            if (_MATRICES.match(name) if cost.flops is None else cost.flops)
        ]

    @property
    def by_host(self) -> bool:
        """Whether rows are ranked by host time, as the GPU is not what limits the speed."""
        waits = (Bound.LAUNCH, Bound.HOST, Bound.SYNC, Bound.DATA)
        return self.clock == "host" or self.verdict in waits
