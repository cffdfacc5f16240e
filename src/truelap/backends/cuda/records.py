"""From CUPTI's activity records to calls. Pure, so recorded buffers test it without a GPU.

From CUDA 12.0 to 13.5, new versions of these records have only appended fields.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from math import prod
from struct import Struct
from typing import NamedTuple

from truelap.backends.backend import TO_HOST, Activity, LiveTrace, TracedCall, Unavailable
from truelap.backends.cuda.kernels import JOIN, MARK

MEMCPY, MEMSET, SERIAL_KERNEL, KERNEL, PEER_COPY, SYNCHRONIZATION = 1, 2, 3, 10, 22, 38
API_KINDS = DRIVER, RUNTIME = 4, 5
# The runtime's two plain copies, and its waits for a stream, an event and a device.
_COPY_CALLS = (31, 41)
_WAITING_CALLS = (*_COPY_CALLS, 131, 137, 165)

_KIND = Struct("=I")
_KERNEL = Struct("=16x QQ 8x I 4x I 40x I 8x Q")  # start, end, device, stream, launch, name
_SHAPE = Struct("=52x 6i")  # a kernel's grid and block
_MEMORY = Struct("=4x B 11x QQ I 4x I I")  # direction, start, end, device, stream, launch
_PEER = Struct("=16x QQ I 4x I 16x I")  # start, end, device, stream, launch
_WAIT = Struct("=4x I QQ I")  # type, start, end, launch
_API = Struct("=I I QQ 4x I")  # kind, function, start, end, thread

_TO_DEVICE, _TO_HOST = ("transfer", "copy host to device"), ("transfer", TO_HOST)
_COPIES = {1: _TO_DEVICE, 2: _TO_HOST, 3: _TO_DEVICE, 4: _TO_HOST, 9: ("copy", "copy on host")}
_EVENT_WAIT, _STREAM_WAIT, _CONTEXT_WAIT = 1, 3, 4
# Polling an event leaves the same record as waiting for it, but never lasts this long.
_SHORTEST_EVENT_WAIT = 25e-6
_SHORTEST_BLOCKING_COPY = 100e-6  # one that is only queued returns sooner
_RETRY = "Time a smaller piece, and start no other profiler inside the call."


class Work(NamedTuple):
    """GPU work, in CUPTI's ticks. Launch numbers rise with each launch, across all threads."""

    kind: str
    name: str
    start: int
    end: int
    device: int
    stream: int
    launch: int
    blocks: int = 0
    threads: int = 0


class Wait(NamedTuple):
    """A synchronising call on the host, in CUPTI's ticks."""

    type: int
    start: int
    end: int
    launch: int = 0


class ApiCall(NamedTuple):
    """A call of the driver or the runtime, which CUPTI can name from its first two fields."""

    kind: int
    function: int
    start: int
    end: int = 0
    thread: int = 0


Record = Work | Wait | ApiCall


def parse(buffer: bytes, offset: int, name_at: Callable[[int], str]) -> Record | None:
    """The record at `offset`, or None if it is of a kind that truelap does not use."""
    (kind,) = _KIND.unpack_from(buffer, offset)
    if kind == KERNEL:
        start, end, device, stream, launch, name = _KERNEL.unpack_from(buffer, offset)
        shape = _SHAPE.unpack_from(buffer, offset)
        blocks, threads = prod(shape[:3]), prod(shape[3:])
        return Work("kernel", name_at(name), start, end, device, stream, launch, blocks, threads)
    if kind in API_KINDS:
        return ApiCall(*_API.unpack_from(buffer, offset))
    if kind == MEMCPY:
        direction, *fields = _MEMORY.unpack_from(buffer, offset)
        return Work(*_COPIES.get(direction, ("copy", "copy on device")), *fields)
    if kind == MEMSET:
        return Work("memset", "memset", *_MEMORY.unpack_from(buffer, offset)[1:])
    if kind == PEER_COPY:
        return Work("transfer", "copy between devices", *_PEER.unpack_from(buffer, offset))
    if kind == SYNCHRONIZATION:
        return Wait(*_WAIT.unpack_from(buffer, offset))
    return None


def split_into_calls(
    records: Iterable[Record],
    on_host: Sequence[tuple[int, int]],
    tick: float,
    api_name: Callable[[int, int], str],
) -> list[TracedCall]:
    """Give each call the work launched between its two marks, and the waits before it returned.

    `on_host` has the ticks at which each call began and returned; `tick` is one tick in seconds.
    Launch numbers decide, not GPU timestamps, which map only roughly onto the host's clock.
    """
    marks, work = [], []
    waits: list[list[tuple[float, float]]] = [[] for _ in on_host]
    api_calls: list[list[str]] = [[] for _ in on_host]
    for record in records:
        if not isinstance(record, Work):
            call = bisect_right(on_host, record.start, key=lambda span: span[0]) - 1
            if call < 0 or record.start > on_host[call][1]:
                continue
            if isinstance(record, ApiCall):
                api_calls[call].append(api_name(record.kind, record.function))
            elif _blocks_host(record, tick):
                began = on_host[call][0]
                waits[call].append(((record.start - began) * tick, (record.end - began) * tick))
        elif record.name == MARK:
            marks.append(record.launch)
        else:
            work.append(record)
    if len(marks) != 2 * len(on_host):
        raise Unavailable("CUPTI lost records, or gave them to another profiler", _RETRY)
    marks.sort()

    # Ticks count from 1970, too far back for a float to keep nanoseconds.
    origin = on_host[0][0] if on_host else 0
    calls: list[list[Activity]] = [[] for _ in on_host]
    devices = {index: f"cuda:{index}" for index in {record.device for record in work}}
    for kind, name, start, end, device, stream, launch, *shape in work:
        call, inside = divmod(bisect_left(marks, launch), 2)
        if launch == 0 or (inside and not 0 < start <= end):
            raise Unavailable("CUPTI returned incomplete records", _RETRY)
        if inside:
            span = (start - origin) * tick, (end - origin) * tick
            calls[call].append(Activity(kind, name, devices[device], stream, *span, *shape))
    return [
        TracedCall(
            activities=tuple(activity for activity in calls[i] if activity.name != JOIN),
            host=(returned - began) * tick,
            waits=tuple(sorted(waits[i])),
            unjoined=_unjoined(calls[i]),
            api_calls=tuple(api_calls[i]),
            began=(began - origin) * tick,
        )
        for i, (began, returned) in enumerate(on_host)
    ]


def live_trace(records: Sequence[Record], seconds_at: Callable[[int], float]) -> LiveTrace:
    """Date each piece of work by the last poll or wait whose launch number comes before its own."""
    anchors = sorted((r.launch, r.start) for r in records if isinstance(r, Wait))
    work, waits = [], []
    for record in records:
        if isinstance(record, Work) and (after := bisect_left(anchors, (record.launch, 0))):
            kind, name, start, end, device, stream, *_ = record
            span = (seconds_at(start), seconds_at(end)) if 0 < start <= end else (0.0, 0.0)
            activity = Activity(kind, name, f"cuda:{device}", stream, *span)
            work.append((seconds_at(anchors[after - 1][1]), activity))
        elif isinstance(record, ApiCall) and record.function in _WAITING_CALLS:
            began, ended = seconds_at(record.start), seconds_at(record.end)
            if record.function not in _COPY_CALLS or ended - began >= _SHORTEST_BLOCKING_COPY:
                waits.append((began, ended, record.thread))
    threads = frozenset(record.thread for record in records if isinstance(record, ApiCall))
    if not threads:  # code that uses only the driver
        blocking = (r for r in records if isinstance(r, Wait) and r.type != _EVENT_WAIT)
        waits = [(seconds_at(wait.start), seconds_at(wait.end), 0) for wait in blocking]
    return LiveTrace(work, waits, threads)


def _unjoined(activities: list[Activity]) -> float:
    joined: dict[str, float] = {}
    for join in (activity for activity in activities if activity.name == JOIN):
        joined[join.device] = max(join.start, joined.get(join.device, join.start))
    others = (a for a in activities if a.name != JOIN and a.device in joined)
    return max([0.0, *(a.end - joined[a.device] for a in others)])


def _blocks_host(wait: Wait, tick: float) -> bool:
    if wait.type == _EVENT_WAIT:
        return (wait.end - wait.start) * tick >= _SHORTEST_EVENT_WAIT
    return wait.type in (_STREAM_WAIT, _CONTEXT_WAIT)
