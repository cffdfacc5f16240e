"""From CUPTI's activity records to calls. Pure, so recorded buffers test it without a GPU.

From CUDA 12.0 to 13.5, new versions of these records have only appended fields.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from struct import Struct
from typing import NamedTuple

from truelap.backends.base import Activity, TracedCall, Unavailable
from truelap.backends.cuda.kernels import JOIN, MARK

MEMCPY, MEMSET, SERIAL_KERNEL, KERNEL, PEER_COPY, SYNCHRONIZATION = 1, 2, 3, 10, 22, 38

_KIND = Struct("=I")
_KERNEL = Struct("=16x QQ 8x I 4x I 40x I 8x Q")  # start, end, device, stream, launch, name
_MEMORY = Struct("=4x B 11x QQ I 4x I I")  # direction, start, end, device, stream, launch
_PEER = Struct("=16x QQ I 4x I 16x I")  # start, end, device, stream, launch
_WAIT = Struct("=4x I QQ")  # type, start, end

_TO_DEVICE, _TO_HOST = ("transfer", "copy host to device"), ("transfer", "copy device to host")
_COPIES = {1: _TO_DEVICE, 2: _TO_HOST, 3: _TO_DEVICE, 4: _TO_HOST, 9: ("copy", "copy on host")}
_EVENT_WAIT, _STREAM_WAIT, _CONTEXT_WAIT = 1, 3, 4
# Polling an event leaves the same record as waiting for it, but never lasts this long.
_SHORTEST_EVENT_WAIT = 25e-6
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


class Wait(NamedTuple):
    """A synchronising call on the host, in CUPTI's ticks."""

    type: int
    start: int
    end: int


def parse(buffer: bytes, offset: int, name_at: Callable[[int], str]) -> Work | Wait | None:
    """The record at `offset`, or None if it is of a kind that truelap does not use."""
    (kind,) = _KIND.unpack_from(buffer, offset)
    if kind == KERNEL:
        *fields, name = _KERNEL.unpack_from(buffer, offset)
        return Work("kernel", name_at(name), *fields)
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
    records: Iterable[Work | Wait], on_host: Sequence[tuple[int, int]], tick: float
) -> list[TracedCall]:
    """Give each call the work launched between its two marks, and the waits before it returned.

    `on_host` has the ticks at which each call began and returned; `tick` is one tick in seconds.
    Launch numbers decide, not GPU timestamps, which map only roughly onto the host's clock.
    """
    marks, work, waits = [], [], []
    for record in records:
        if isinstance(record, Wait):
            if _blocks_host(record, tick):
                waits.append(record.start)
        elif record.name == MARK:
            marks.append(record.launch)
        else:
            work.append(record)
    if len(marks) != 2 * len(on_host):
        raise Unavailable("CUPTI lost records, or gave them to another profiler", _RETRY)
    marks.sort()
    waits.sort()

    # Ticks count from 1970, too far back for a float to keep nanoseconds.
    origin = on_host[0][0] if on_host else 0
    calls: list[list[Activity]] = [[] for _ in on_host]
    devices = {index: f"cuda:{index}" for index in {record.device for record in work}}
    for kind, name, start, end, device, stream, launch in work:
        call, inside = divmod(bisect_left(marks, launch), 2)
        if launch == 0 or (inside and not 0 < start <= end):
            raise Unavailable("CUPTI returned incomplete records", _RETRY)
        if inside:
            span = (start - origin) * tick, (end - origin) * tick
            calls[call].append(Activity(kind, name, devices[device], stream, *span))
    return [
        _traced_call(activities, bisect_right(waits, returned) - bisect_left(waits, began))
        for activities, (began, returned) in zip(calls, on_host, strict=True)
    ]


def _traced_call(activities: list[Activity], waits: int) -> TracedCall:
    joined: dict[str, float] = {}
    for join in (activity for activity in activities if activity.name == JOIN):
        joined[join.device] = max(join.start, joined.get(join.device, join.start))
    own = tuple(activity for activity in activities if activity.name != JOIN)
    overruns = (a.end - joined[a.device] for a in own if a.device in joined)
    return TracedCall(own, waits, unjoined=max([0.0, *overruns]))


def _blocks_host(wait: Wait, tick: float) -> bool:
    if wait.type == _EVENT_WAIT:
        return (wait.end - wait.start) * tick >= _SHORTEST_EVENT_WAIT
    return wait.type in (_STREAM_WAIT, _CONTEXT_WAIT)
