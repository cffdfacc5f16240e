"""Thin wrappers of CUPTI's activity API. They keep no state: cupti_session.py owns that."""

import ctypes
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from truelap.backends import native
from truelap.backends.cuda import driver, records
from truelap.core.errors import Unavailable

_NO_MORE_RECORDS = 12  # cupti.h: CUPTI_ERROR_MAX_LIMIT_REACHED
_LONGEST_RECORD = 256  # bytes; a kernel's record has 248 in CUDA 13.5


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


@cache
def buffer_lender() -> ctypes.CDLL:
    """The library built from buffers.c, whose callbacks lend CUPTI the memory for its records."""
    loaded = native.load(Path(__file__).with_name("buffers.c"))
    loaded.truelap_buffer_take.restype = c_void_p
    return loaded


def version() -> int:
    number = c_uint32()
    library().cuptiGetVersion(byref(number))
    return number.value


def timestamp() -> int:
    ticks = c_uint64()
    library().cuptiGetTimestamp(byref(ticks))
    return ticks.value


def completed_buffers() -> Iterator[tuple[bytes, list[int]]]:
    """Each buffer's content, with the offsets of its records.

    If records could not be read, Unavailable is raised once every buffer has been taken.
    """
    next_record, lost = library().cuptiActivityGetNextRecord, False
    for buffer, filled in _taken_buffers():
        record, offsets = c_void_p(), []
        cursor = byref(record)
        while not (status := next_record(buffer, filled, cursor)):
            offsets.append((record.value or 0) - (buffer.value or 0))
        # CUPTI stops at an incomplete record. The last one may be a call that is still running.
        rest = filled.value - max(offsets, default=0)
        lost |= status != _NO_MORE_RECORDS and rest > 2 * _LONGEST_RECORD
        yield ctypes.string_at(buffer, filled.value), offsets
    if lost:
        raise Unavailable("CUPTI returned incomplete records", records.RETRY)


def discard_buffers() -> None:
    for _ in _taken_buffers():
        pass


def _taken_buffers() -> Iterator[tuple[c_void_p, c_size_t]]:
    """Each completed buffer that is not empty, with its length. It is freed after its turn."""
    helper, filled = buffer_lender(), c_size_t()
    while address := helper.truelap_buffer_take(byref(filled)):
        try:
            if filled.value:
                yield c_void_p(address), filled
        finally:
            helper.truelap_buffer_free(c_void_p(address))


def name_at(address: int) -> str:
    """The kernel name at an address from a record. The address is valid until CUPTI detaches."""
    return ctypes.string_at(address).decode(errors="replace") if address else "unnamed kernel"


def api_name(kind: int, function: int) -> str:
    """A call's plain name: "cudaMemcpy" also for the per-thread "cudaMemcpy_ptds_v7000"."""
    name, domain = c_char_p(), records.API_KINDS.index(kind) + 1
    library().cuptiGetCallbackName(domain, function, byref(name))
    return (name.value or b"").decode().partition("_")[0]


def dropped_records() -> int:
    """How many records CUPTI has dropped since the last call of this function."""
    count = c_size_t()
    library().cuptiActivityGetNumDroppedRecords(None, 0, byref(count))
    return count.value


def check(status: int) -> None:
    if status:
        text = c_char_p()
        library().cuptiGetResultString(status, byref(text))
        raise Unavailable(f"CUPTI failed with {(text.value or b'').decode() or status}")
