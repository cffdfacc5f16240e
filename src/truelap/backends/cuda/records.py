"""From CUPTI's activity records to traces. It calls no CUDA, so recorded buffers can test it.

From CUDA 11.8 to 13.5, new versions of these records have only appended fields.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from struct import Struct
from typing import NamedTuple

from truelap.backends.cuda.kernels import JOIN, MARK
from truelap.core.errors import Unavailable
from truelap.trace.model import ON_DEVICE, TO_DEVICE, TO_HOST, Activity, HostCall, Trace

MEMCPY, MEMSET, SERIAL_KERNEL, KERNEL, PEER_COPY, SYNCHRONIZATION = 1, 2, 3, 10, 22, 38  # cupti.h
API_KINDS = DRIVER, RUNTIME = 4, 5  # cupti.h
_COPY_CALLS = ("cudaMemcpy", "cudaMemcpyAsync")
_WAITING_CALLS = ("cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize")

_KIND = Struct("=I")
# Registers, start, end, device, stream, grid and block, two kinds of shared memory, launch id,
# the name's address, the CUDA graph's id and local memory.
_KERNEL = Struct("=6x H 8x QQ 8x I 4x I 6i 2i 8x I 8x Q 44x I 32x Q")
_MEMORY = Struct("=4x B 11x QQ I 4x I I")  # direction, start, end, device, stream, launch id
_PEER = Struct("=16x QQ I 4x I 16x I")  # start, end, device, stream, launch id
_SYNC = Struct("=4x I QQ I")  # type, start, end, launch id
_API = Struct("=4x I QQ 4x I I")  # function, start, end, thread, launch id

_TO_DEVICE, _TO_HOST = ("transfer", TO_DEVICE), ("transfer", TO_HOST)
_COPIES = {1: _TO_DEVICE, 2: _TO_HOST, 3: _TO_DEVICE, 4: _TO_HOST, 9: ("copy", "copy on host")}
_EVENT_WAIT, _STREAM_WAIT, _CONTEXT_WAIT = 1, 3, 4  # cupti.h: types of synchronization
_SHORTEST_EVENT_WAIT = 25e-6  # seconds; a poll leaves the same record as a wait, but is shorter
_SHORTEST_BLOCKING_COPY = 100e-6  # seconds; a copy that is only queued returns sooner
RETRY = "Time a smaller piece of code, and start no other profiler inside the call."
_MISNUMBERED = (
    "CUPTI gave a CUDA graph's launches the wrong ids, as it can after it has been attached twice",
    "Measure in a new process, or use the CUPTI of CUDA 13.1 Update 1 or later.",
)
_device = cache("cuda:{}".format)


class Synchronization(NamedTuple):
    """CUPTI's record of a wait or a poll, which comes even when API calls are not recorded."""

    type: int
    start: float
    end: float
    launch: int = 0

    def as_call(self) -> HostCall:
        return HostCall("wait", self.start, self.end, self.launch)


class GraphKernel(Activity):
    """A kernel that ran as part of a CUDA graph."""

    __slots__ = ()


CuptiRecord = Activity | Synchronization | HostCall


@dataclass(frozen=True)
class RecordParser:
    seconds_at: Callable[[int], float]  # turns CUPTI's ticks into seconds
    kernel_name: Callable[[int], str]
    api_name: Callable[[int, int], str]

    def parse(self, buffer: bytes, offset: int) -> CuptiRecord | None:
        """The record at `offset`, or None if it is of a kind that truelap does not use."""
        (kind,), seconds_at = _KIND.unpack_from(buffer, offset), self.seconds_at
        if kind == KERNEL:
            registers, start, end, device, stream, *shape, launch, name, graph, local = (
                _KERNEL.unpack_from(buffer, offset)
            )
            sizes = prod(shape[:3]), prod(shape[3:6]), registers, sum(shape[6:]), local
            name = self.kernel_name(name)
            kernel = self._activity("kernel", name, start, end, device, stream, launch, *sizes)
            return GraphKernel(*kernel) if graph else kernel
        if kind in API_KINDS:
            function, start, end, thread, launch = _API.unpack_from(buffer, offset)
            name = self.api_name(kind, function)
            return HostCall(name, seconds_at(start), seconds_at(end), launch, thread)
        if kind == MEMCPY:
            direction, *fields = _MEMORY.unpack_from(buffer, offset)
            return self._activity(*_COPIES.get(direction, ("copy", ON_DEVICE)), *fields)
        if kind == MEMSET:
            return self._activity("memset", "memset", *_MEMORY.unpack_from(buffer, offset)[1:])
        if kind == PEER_COPY:
            fields = list(_PEER.unpack_from(buffer, offset))
            return self._activity("transfer", "copy between devices", *fields)
        if kind == SYNCHRONIZATION:
            wait, start, end, launch = _SYNC.unpack_from(buffer, offset)
            return Synchronization(wait, seconds_at(start), seconds_at(end), launch)
        return None

    def _activity(
        self, kind: str, name: str, start: int, end: int, device: int, stream: int, *rest: int
    ) -> Activity:
        span = (self.seconds_at(start), self.seconds_at(end)) if 0 < start <= end else (0.0, 0.0)
        return Activity(kind, name, _device(device), stream, *span, *rest)


def split_into_calls(
    records: Iterable[CuptiRecord], on_host: Sequence[tuple[float, float]]
) -> list[Trace]:
    """Give each call the work launched between its two marks, and the waits before it returned.

    `on_host` has the times at which each call began and returned. Launch ids decide which call
    work belongs to, because the GPU's timestamps map only roughly onto the host's clock.
    """
    marks, work = [], []
    waits: list[list[HostCall]] = [[] for _ in on_host]
    api_calls: list[list[HostCall]] = [[] for _ in on_host]
    for record in records:
        if not isinstance(record, Activity):
            call = bisect_right(on_host, record.start, key=lambda span: span[0]) - 1
            if call < 0 or record.start > on_host[call][1]:
                continue
            if isinstance(record, HostCall):
                api_calls[call].append(record)
            elif _blocks_host(record):
                waits[call].append(record.as_call())
        elif record.name == MARK:
            marks.append(record)
        else:
            work.append(record)
    if len(marks) != 2 * len(on_host):
        raise Unavailable("CUPTI lost records, or gave them to another profiler", RETRY)

    marks.sort(key=lambda mark: mark.launch)
    mark_ids = [mark.launch for mark in marks]
    calls: list[list[Activity]] = [[] for _ in on_host]
    for activity in work:
        call, inside = divmod(bisect_left(mark_ids, activity.launch), 2)
        if activity.launch == 0 or (inside and activity.start == activity.end == 0):
            raise Unavailable("CUPTI returned incomplete records", RETRY)
        if inside:
            calls[call].append(activity)
    if _has_lost_a_graph(calls, work, marks):
        raise Unavailable(*_MISNUMBERED)
    return [
        Trace(
            tuple(activity for activity in calls[i] if activity.name != JOIN),
            *span,
            waits=tuple(sorted(waits[i])),
            api_calls=tuple(api_calls[i]),
            unjoined=_unjoined(calls[i]),
            local_for_any_kernel=marks[2 * i].local_reserved_bytes,
        )
        for i, span in enumerate(on_host)
    ]


def live_trace(records: Sequence[CuptiRecord], start: float, end: float) -> Trace:
    """A running program's trace. Each launch is dated by the last poll or wait before it."""
    syncs = [record for record in records if isinstance(record, Synchronization)]
    api_calls = [record for record in records if isinstance(record, HostCall)]
    anchors = sorted((sync.launch, sync.start) for sync in syncs)
    if any(_is_out_of_order(call, anchors) for call in api_calls if call.name == "cudaGraphLaunch"):
        raise Unavailable(*_MISNUMBERED)
    activities = [
        record._replace(launched=anchors[after - 1][1])
        for record in records
        if isinstance(record, Activity) and (after := bisect_left(anchors, (record.launch,)))
    ]
    waits = [
        call
        for call in api_calls
        if call.name in _WAITING_CALLS
        or (call.name in _COPY_CALLS and call.end - call.start >= _SHORTEST_BLOCKING_COPY)
    ]
    if not api_calls:  # the program uses the driver without the runtime
        waits = [sync.as_call() for sync in syncs if sync.type != _EVENT_WAIT]
    return Trace(tuple(activities), start, end, tuple(waits), tuple(api_calls))


def _has_lost_a_graph(
    calls: list[list[Activity]], work: list[Activity], marks: list[Activity]
) -> bool:
    """Whether a call got no graph by the ids, though one ran between its marks on the same GPU."""
    starts = sorted(a.start for a in work if type(a) is GraphKernel and a.device == marks[0].device)
    return any(
        bisect_right(starts, begin.end) < bisect_left(starts, end.start)
        and GraphKernel not in map(type, call)
        for call, begin, end in zip(calls, marks[::2], marks[1::2], strict=True)
    )


def _is_out_of_order(call: HostCall, anchors: list[tuple[int, float]]) -> bool:
    """Whether a call's id puts it well away from its time. Threads can swap close neighbours."""
    place = bisect_left(anchors, (call.launch,))
    earlier, later = anchors[max(0, place - 2) : max(0, place - 1)], anchors[place + 1 : place + 2]
    return any(at > call.end for _, at in earlier) or any(at < call.start for _, at in later)


def _unjoined(activities: list[Activity]) -> float:
    """Seconds for which work ran on after the join kernels on the caller's streams had begun."""
    joined: dict[str, float] = {}
    for join in (activity for activity in activities if activity.name == JOIN):
        joined[join.device] = max(join.start, joined.get(join.device, join.start))
    others = (a for a in activities if a.name != JOIN and a.device in joined)
    return max([0.0, *(a.end - joined[a.device] for a in others)])


def _blocks_host(sync: Synchronization) -> bool:
    if sync.type == _EVENT_WAIT:
        return sync.end - sync.start >= _SHORTEST_EVENT_WAIT
    return sync.type in (_STREAM_WAIT, _CONTEXT_WAIT)
