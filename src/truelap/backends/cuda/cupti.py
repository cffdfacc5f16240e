"""CUPTI's activity API: switching it on and off without disturbing other profilers."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

from truelap.backends.backend import Unavailable
from truelap.backends.cuda import buffers, driver, quiet, records

_WORK_KINDS = (records.KERNEL, records.MEMCPY, records.MEMSET, records.PEER_COPY)
_NOT_COMPATIBLE, _HAS_SUBSCRIBER = 14, 39
_FLUSH_FORCED = 1
_CUDA_12_6 = 24
# CUPTI loses this much GPU memory each time it detaches, until the process ends.
_BYTES_LOST_BY_DETACHING = 600_000
_SHARE_OF_MEMORY_TO_LOSE = 0.01

_enabled = False
_attached = False
_times_detached = 0
_has_graphs = False


def under_nsight_compute() -> bool:
    return "NV_COMPUTE_PROFILER_PERFWORKS_DIR" in os.environ


@cache
def library() -> ctypes.CDLL:
    try:
        return driver.nvidia_library("cupti")
    except OSError:
        raise Unavailable(
            "libcupti was not found",
            "Install nvidia-cuda-cupti (CUDA 13) or nvidia-cuda-cupti-cu12 with pip.",
        ) from None


def version() -> int:
    number = c_uint32()
    library().cuptiGetVersion(byref(number))
    return number.value


def timestamp() -> int:
    ticks = c_uint64()
    library().cuptiGetTimestamp(byref(ticks))
    return ticks.value


def enable(host_kinds: Sequence[int]) -> None:
    """Start recording GPU work, and these kinds of record from the host."""
    global _enabled, _attached
    if os.environ.get("TRUELAP_NO_CUPTI", "0") not in ("", "0"):
        raise Unavailable("TRUELAP_NO_CUPTI is set", "Unset it.")
    if under_nsight_compute() or "NSYS_PROFILING_SESSION_ID" in os.environ:
        raise Unavailable("CUPTI belongs to Nsight", "Time the code outside Nsight.")
    cupti, helper = library(), buffers.library()
    disable()  # in case Ctrl-C interrupted the last one
    for _ in completed_buffers():
        pass
    quiet.library()  # fails, if it has to, before CUPTI is touched
    attaching, _attached = not _attached, True
    _require_nobody_tracing(attaching)
    _enabled = True
    callbacks = helper.truelap_buffer_requested, helper.truelap_buffer_completed
    _check(cupti.cuptiActivityRegisterCallbacks(*callbacks))
    dropped_records()
    for kind in (*_WORK_KINDS, *host_kinds):
        _check(cupti.cuptiActivityEnable(kind))


def _asking_who_traces() -> tuple[quiet.Call, quiet.Call]:
    # CUPTI has no call that asks this. But it refuses serial kernel records while anyone collects
    # concurrent ones, as every profiler does, torch.profiler in its warm-up steps included.
    cupti, serial = library(), (records.SERIAL_KERNEL,)
    return (
        quiet.Call(cupti.cuptiActivityEnable, serial, checked=True),
        quiet.Call(cupti.cuptiActivityDisable, serial),
    )


def _require_nobody_tracing(attaching: bool) -> None:
    # The first call attaches CUPTI. That takes CUPTI's lock and then the context's, and a launch
    # on another thread takes them the other way round.
    status = quiet.run(*_asking_who_traces(), wait=attaching)
    if status in (_NOT_COMPATIBLE, _HAS_SUBSCRIBER):
        raise Unavailable("another profiler is using CUPTI", "Time the code outside the profiler.")
    _check(status)


def disable() -> None:
    """Stop recording, and have every buffer completed."""
    global _enabled
    if _enabled:
        for kind in (*_WORK_KINDS, records.SYNCHRONIZATION, *records.API_KINDS):
            library().cuptiActivityDisable(kind)
        library().cuptiActivityFlushAll(_FLUSH_FORCED)
        _enabled = False


def completed_buffers() -> Iterator[tuple[bytes, list[int]]]:
    """Each buffer's content, with the offsets of its records."""
    helper, next_record = buffers.library(), library().cuptiActivityGetNextRecord
    filled = c_size_t()
    while address := helper.truelap_buffer_take(byref(filled)):
        buffer, record, offsets = c_void_p(address), c_void_p(), []
        try:
            cursor = byref(record)
            while filled.value and next_record(buffer, filled, cursor) == 0:
                offsets.append((record.value or 0) - address)
            content = ctypes.string_at(address, filled.value)
        finally:
            helper.truelap_buffer_free(buffer)
        yield content, offsets


def name_at(address: int) -> str:
    """A kernel's name. The address is good until CUPTI detaches."""
    return ctypes.string_at(address).decode(errors="replace") if address else "unnamed kernel"


def api_name(kind: int, function: int) -> str:
    name, domain = c_char_p(), records.API_KINDS.index(kind) + 1
    library().cuptiGetCallbackName(domain, function, byref(name))
    return (name.value or b"").decode().partition("_")[0]


def dropped_records() -> int:
    """The number lost since the last time this was asked."""
    count = c_size_t()
    library().cuptiActivityGetNumDroppedRecords(None, 0, byref(count))
    return count.value


def note_graphs() -> None:
    """A graph that was captured with CUPTI attached can fault when replayed after it has left."""
    global _has_graphs
    _has_graphs = True


def detach(gpu_memory: int, contexts: Iterable[driver.Context] = ()) -> str | None:
    """Take CUPTI out of the launch path, which disabling does not. If it has to stay, say why."""
    global _attached, _times_detached
    if not _attached:
        return None
    if _has_graphs:
        return "detaching it could break the program's CUDA graphs"
    if version() < _CUDA_12_6:
        return "before CUDA 12.6, detaching it breaks CUDA graphs"
    if _times_detached * _BYTES_LOST_BY_DETACHING > _SHARE_OF_MEMORY_TO_LOSE * gpu_memory:
        return "detaching it again would cost too much GPU memory"
    driver.drain(contexts)  # here, since CUPTI's own wait would hold the GIL
    cupti, subscriber = library(), c_void_p()
    _attached = False
    # Leaving, and even subscribing for a moment, can crash a CUDA call on another thread.
    if quiet.run(
        # No callback is ever enabled, so any function will do.
        quiet.Call(
            cupti.cuptiSubscribe, (byref(subscriber), cupti.cuptiGetLastError, None), checked=True
        ),
        quiet.Call(cupti.cuptiUnsubscribe, (subscriber,)),
        *_asking_who_traces(),
        quiet.Call(cupti.cuptiFinalize),
    ):
        _attached = True
        return "another profiler has used it"
    _times_detached += 1
    return None


def _check(status: int) -> None:
    if status:
        text = c_char_p()
        library().cuptiGetResultString(status, byref(text))
        raise Unavailable(f"CUPTI answered {(text.value or b'').decode() or status}")
