"""The one owner of CUPTI in a process. It attaches, records and detaches.

Timed calls and watched programs take turns through it, and it leaves other profilers undisturbed.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_void_p
from functools import cache
from typing import NamedTuple

from truelap.backends.cuda import cupti, driver, quiet, records
from truelap.backends.cuda.driver import Context
from truelap.backends.cuda.quiet import NativeCall
from truelap.backends.cuda.records import CuptiRecord, RecordParser
from truelap.core.env_flags import is_switched_on
from truelap.core.errors import Unavailable
from truelap.core.log import log

_WORK_KINDS = (records.KERNEL, records.MEMCPY, records.MEMSET, records.PEER_COPY)
_NOT_COMPATIBLE, _HAS_SUBSCRIBER = 14, 39  # cupti.h: results
_FLUSH_FORCED = 1  # cupti.h: complete even the buffers that hold unfinished work
_DRIVER_CALLS = 1  # cupti_callbacks.h: CUPTI_CB_DOMAIN_DRIVER_API
_CUDA_12_6 = 24  # CUPTI's API version in that release
_BYTES_LOST_BY_DETACHING = 600_000  # of GPU memory each time, until the process ends
_SHARE_OF_MEMORY_TO_LOSE = 0.01  # of the GPU's memory; once that is lost, CUPTI stays attached
_SHORTEST_CALIBRATION = 2e-3  # seconds; long enough to measure a tick to a fraction of a percent

_CallingBack = Callable[[], AbstractContextManager[None]]


class Recording(NamedTuple):
    records: list[CuptiRecord]
    start: float
    end: float
    seconds_at: Callable[[int], float]  # turns a `cupti.timestamp` into the records' seconds


class CuptiSession:
    def __init__(self) -> None:
        self.attached = False
        self.has_graphs = False  # a CUDA graph captured under CUPTI can fault after detaching
        self._in_use = threading.Lock()
        self._user: object = None
        self._enabled = False
        self._times_detached = 0
        self._clocks_at_start = 0.0, 0

    def start(self, user: object, host_kinds: Sequence[int]) -> None:
        """Record GPU work and these kinds of host record, until `user` calls `release`."""
        self._take_turn(user)
        try:
            self._enable(host_kinds)
        except BaseException:
            self.release(user)
            raise
        self._clocks_at_start = _read_both_clocks()

    def read(self, contexts: Iterable[Context] = (), on_host_clock: bool = False) -> Recording:
        """Stop recording once `contexts` are idle, and parse the records.

        Times count from the start of the recording, or else are those of `time.perf_counter`.
        """
        tick, first_tick = _tick_length(self._clocks_at_start), self._clocks_at_start[1]
        start = self._clocks_at_start[0] if on_host_clock else 0.0

        def seconds_at(ticks: int) -> float:
            return start + (ticks - first_tick) * tick

        end = seconds_at(cupti.timestamp())
        self._disable(contexts)
        parse = RecordParser(seconds_at, cache(cupti.name_at), cache(cupti.api_name)).parse
        parsed = [
            record
            for buffer, offsets in cupti.completed_buffers()
            for offset in offsets
            if (record := parse(buffer, offset)) is not None
        ]
        if dropped := cupti.dropped_records():
            raise Unavailable(f"CUPTI dropped {dropped} records", "Time a smaller piece of code.")
        return Recording(parsed, start, end, seconds_at)

    @contextmanager
    def subscribed(self, callback: object, argument: object) -> Iterator[_CallingBack]:
        """Take a turn that records nothing, and yield a context manager.

        Within that, CUPTI calls the native `callback` before and after each call of the driver.
        """
        subscriber = c_void_p()

        @contextmanager
        def calling_back() -> Iterator[None]:
            switch = cupti.library().cuptiEnableDomain
            try:
                _quietly(switch, 1, subscriber, _DRIVER_CALLS)
                yield
            finally:
                quiet.run(NativeCall(switch, (0, subscriber, _DRIVER_CALLS)))

        self._take_turn(subscriber)
        try:
            self._attach()
            _quietly(cupti.library().cuptiSubscribe, byref(subscriber), callback, argument)
            try:
                yield calling_back
            finally:
                quiet.run(NativeCall(cupti.library().cuptiUnsubscribe, (subscriber,)))
        finally:
            self.release(subscriber)

    def release(self, user: object, contexts: Iterable[Context] = ()) -> None:
        """End `user`'s turn, if it has one. CUPTI stays attached."""
        if self._user is user:
            try:
                self._disable(contexts)
            finally:
                self._user = None
                self._in_use.release()

    def detach(self, contexts: Iterable[Context], gpu_memory: int) -> str | None:
        """Take CUPTI out of the launch path. If it has to stay attached, return the reason."""
        if self._in_use.locked():
            return "another measurement is using it"
        with self._in_use:
            if not self.attached:
                return None
            reason = self._reason_to_stay(gpu_memory) or self._finalize(contexts)
            log(f"CUPTI stays attached: {reason}" if reason else "CUPTI detached")
            return reason

    def _take_turn(self, user: object) -> None:
        if not self._in_use.acquire(blocking=False):
            raise Unavailable("another measurement is using CUPTI", "Run one at a time.")
        self._user = user

    def _attach(self) -> None:
        if is_switched_on("TRUELAP_NO_CUPTI"):
            raise Unavailable("TRUELAP_NO_CUPTI is set", "Unset it.")
        if cupti.under_nsight_compute() or "NSYS_PROFILING_SESSION_ID" in os.environ:
            raise Unavailable("Nsight is using CUPTI", "Time the code outside Nsight.")
        if not getattr(sys, "_is_gil_enabled", lambda: True)():  # `quiet` holds threads with it
            reason = "without the GIL, attaching CUPTI can hang or crash the program"
            raise Unavailable(reason, "Use the usual build of Python, or set PYTHON_GIL=1.")
        check = _check_for_other_profiler()
        self._disable(())  # in case Ctrl-C interrupted the last recording
        cupti.discard_buffers()
        quiet.library()  # if this helper is missing, fail before CUPTI is touched
        attaching, self.attached = not self.attached, True
        # The first call attaches CUPTI. That takes CUPTI's lock and then the context's, and a
        # launch on another thread takes them the other way round.
        _require_free(quiet.run(*check, wait=attaching))

    def _enable(self, host_kinds: Sequence[int]) -> None:
        self._attach()
        library, lender = cupti.library(), cupti.buffer_lender()
        self._enabled = True
        callbacks = lender.truelap_buffer_requested, lender.truelap_buffer_completed
        cupti.check(library.cuptiActivityRegisterCallbacks(*callbacks))
        cupti.dropped_records()  # asking resets the count
        for kind in (*_WORK_KINDS, *host_kinds):
            cupti.check(library.cuptiActivityEnable(kind))

    def _disable(self, contexts: Iterable[Context]) -> None:
        if self._enabled:
            driver.drain(contexts)
            for kind in (*_WORK_KINDS, records.SYNCHRONIZATION, *records.API_KINDS):
                cupti.library().cuptiActivityDisable(kind)
            cupti.library().cuptiActivityFlushAll(_FLUSH_FORCED)
            self._enabled = False

    def _reason_to_stay(self, gpu_memory: int) -> str | None:
        if self.has_graphs:
            return "detaching it could break the program's CUDA graphs"
        if cupti.version() < _CUDA_12_6:
            return "before CUDA 12.6, detaching it breaks CUDA graphs"
        if self._times_detached * _BYTES_LOST_BY_DETACHING > _SHARE_OF_MEMORY_TO_LOSE * gpu_memory:
            return "detaching it again would cost too much GPU memory"
        return None

    def _finalize(self, contexts: Iterable[Context]) -> str | None:
        driver.drain(contexts)  # here, since CUPTI's own wait would hold the GIL
        library, subscriber = cupti.library(), c_void_p()
        # No callback is ever enabled, so any function will do.
        subscription = byref(subscriber), library.cuptiGetLastError, None
        self.attached = False
        # Detaching, and even subscribing for a moment, can crash a CUDA call on another thread.
        if quiet.run(
            NativeCall(library.cuptiSubscribe, subscription, checked=True),
            NativeCall(library.cuptiUnsubscribe, (subscriber,)),
            *_check_for_other_profiler(),
            NativeCall(library.cuptiFinalize),
        ):
            self.attached = True
            return "another profiler has used it"
        self._times_detached += 1
        return None


SESSION = CuptiSession()


def _quietly(function: object, *arguments: object) -> None:
    _require_free(quiet.run(NativeCall(function, arguments, checked=True)))


def _require_free(status: int) -> None:
    if status in (_NOT_COMPATIBLE, _HAS_SUBSCRIBER):
        raise Unavailable("another profiler is using CUPTI", "Time the code outside the profiler.")
    cupti.check(status)


def _check_for_other_profiler() -> tuple[NativeCall, NativeCall]:
    # CUPTI cannot be asked who is tracing. But it refuses serial kernel records while anyone
    # collects concurrent ones, as every profiler does, even torch.profiler in its warm-up steps.
    library, serial = cupti.library(), (records.SERIAL_KERNEL,)
    enable = NativeCall(library.cuptiActivityEnable, serial, checked=True)
    return enable, NativeCall(library.cuptiActivityDisable, serial)


def _read_both_clocks() -> tuple[float, int]:
    """`perf_counter` seconds and CUPTI's ticks at one moment, from the quickest of a few tries."""
    tries = [(time.perf_counter(), cupti.timestamp(), time.perf_counter()) for _ in range(5)]
    before, ticks, after = min(tries, key=lambda reading: reading[2] - reading[0])
    return (before + after) / 2, ticks


def _tick_length(clocks_at_start: tuple[float, int]) -> float:
    """Seconds in a CUPTI tick: a nanosecond, unless torch.profiler left it counting CPU cycles."""
    while True:
        seconds, ticks = _read_both_clocks()
        elapsed = seconds - clocks_at_start[0]
        tick = elapsed / max(1, ticks - clocks_at_start[1])
        if abs(tick / 1e-9 - 1) < 0.005:
            return 1e-9
        if elapsed >= _SHORTEST_CALIBRATION:
            return tick
