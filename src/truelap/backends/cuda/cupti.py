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
    """Each buffer's content, with the offsets of its records."""
    helper, next_record = buffer_lender(), library().cuptiActivityGetNextRecord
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
    """The kernel name at an address from a record. The address is valid until CUPTI detaches."""
    return ctypes.string_at(address).decode(errors="replace") if address else "unnamed kernel"


def api_name(kind: int, function: int) -> str:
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
