"""A trace: the GPU's work and the host's CUDA calls over a stretch of time, on one clock."""

from dataclasses import dataclass
from typing import NamedTuple

from truelap.core.stats.series import union_length

TO_DEVICE, TO_HOST = "copy host to device", "copy device to host"
ON_DEVICE = "copy on device"


class Activity(NamedTuple):
    """A kernel, copy or memset on a GPU. It is a tuple because one call may have 100,000."""

    kind: str  # "kernel", "transfer" (to or from the host), "copy" or "memset"
    name: str
    device: str
    stream: int
    start: float  # seconds; `start` and `end` are both 0 if the work had not finished
    end: float
    launch: int = 0  # the id of the host call that launched it; ids rise across all threads
    blocks: int = 0
    threads: int = 0  # in a block
    registers: int = 0  # for a thread
    shared_bytes: int = 0  # for a block, static and dynamic together
    # Local memory for all the threads that the GPU can hold: what the kernel uses, plus a fixed
    # amount for each thread (576 bytes on an H100). CUPTI's figure for one thread is always 0.
    local_reserved_bytes: int = 0
    launched: float = 0.0  # in a watched program, the last known host time before the launch

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def is_collective(self) -> bool:
        return "nccl" in (start := self.name[:16]) or "rccl" in start or "msccl" in start


class HostCall(NamedTuple):
    """A call of the CUDA driver or runtime. It shares its `launch` id with the work it launched."""

    name: str
    start: float
    end: float
    launch: int = 0
    thread: int = 0  # 32 bits of the calling thread's id; 0 if that is not known


Shapes = tuple[tuple[int, ...], ...]  # of an operator's tensor arguments


class OperatorCall(NamedTuple):
    """One of a framework's operators, such as "aten::mm", on the host."""

    name: str
    start: float
    end: float
    shapes: Shapes = ()


class OperatorWork(NamedTuple):
    """An operator's call on the host, with the FLOPs and bytes that follow from its shapes."""

    name: str
    start: float
    end: float
    dtype: str  # of its arithmetic
    flops: int
    nbytes: int  # read plus written
    bias_bytes: int = 0  # for a convolution: what adding its bias in a further kernel would move


@dataclass(frozen=True)
class Trace:
    """One traced call, or a few steps of a running program. All times are seconds."""

    activities: tuple[Activity, ...]
    start: float
    end: float  # when the call returned or the steps ended on the host; GPU work can go on after
    waits: tuple[HostCall, ...] = ()  # the CUDA calls in which the host waited for the GPU
    api_calls: tuple[HostCall, ...] = ()
    unjoined: float = 0.0  # how long other streams ran on after the caller's streams had finished
    local_for_any_kernel: int = 0  # the `local_reserved_bytes` of a kernel without local memory

    @property
    def host(self) -> float:
        """Seconds from `start` to `end` on the host, including what tracing itself adds."""
        return self.end - self.start

    def busy(self, device: str) -> float:
        """Seconds in which one GPU had work. Work that overlaps counts once."""
        return union_length((a.start, a.end) for a in self.activities if a.device == device)
