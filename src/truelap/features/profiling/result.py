"""The result of `profile`."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.core.estimate import Estimate
from truelap.results import findings
from truelap.results.base import Result
from truelap.results.verdicts import Bound
from truelap.trace.kernel_table import Kernel
from truelap.trace.timeline import Timeline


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


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(Result):
    kind: ClassVar[str] = "profile"
    clock: str
    """"device" for time in which a GPU is busy, or "host"."""
    total: float
    """Seconds a call or step, on that clock."""
    unattributed: float
    step: Estimate | None
    """The wall time of a call or step, undisturbed. None if it ran out of memory."""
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

    @property
    def ok(self) -> bool:
        return not findings.out_of_memory.among(self.findings)

    @property
    def by_host(self) -> bool:
        """Whether rows are ranked by host time, as the GPU is not what limits the speed."""
        waits = (Bound.LAUNCH, Bound.HOST, Bound.SYNC, Bound.DATA)
        return self.clock == "host" or self.verdict in waits
