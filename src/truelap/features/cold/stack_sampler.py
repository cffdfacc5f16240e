"""Sampling the calling thread's native stack through stack_sampler.c, and naming its frames."""

import ctypes
import mmap
import os
import time
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

from truelap.backends import native
from truelap.core.errors import Unavailable

_HANDLER_FRAMES = 2  # on top of each stack: the signal handler and the kernel's trampoline


class StackSample(NamedTuple):
    began: float  # by `time.monotonic`
    ended: float
    page_faults: int
    addresses: tuple[int, ...]  # innermost first; none if the thread was asleep


class StackSampler:
    """Samples the calling thread's stack until `stop`. A process can have only one."""

    def __init__(self) -> None:
        self._library = native.load(Path(__file__).with_suffix(".c"))
        if self._library.truelap_sampler_start():
            raise Unavailable("this system does not let a process sample its own stack")

    def begin_stage(self, shortest_period: float) -> None:
        self._library.truelap_sampler_begin_stage(round(shortest_period * 1e9))

    def stop(self) -> list[StackSample]:
        self._library.truelap_sampler_stop()
        used = c_size_t.in_dll(self._library, "truelap_words_used").value
        words = POINTER(c_uint64).in_dll(self._library, "truelap_samples")[:used]
        samples, at = [], 0
        while at < used:
            began, ended, faults, depth = words[at : at + 4]
            frames = words[at + 4 + _HANDLER_FRAMES : at + 4 + depth]
            samples.append(StackSample(began / 1e9, ended / 1e9, faults, tuple(frames)))
            at += 4 + depth
        return sorted(samples)


def page_fault_cost() -> float:
    """Seconds for the cheapest kind of page fault, which maps a page of zeros."""
    pages, costs = 256, []
    for _ in range(5):
        with mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
            began = time.perf_counter()
            memory[:: mmap.PAGESIZE] = bytes(pages)
            costs.append((time.perf_counter() - began) / pages)
    return min(costs)


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("symbol", c_char_p), ("start", c_void_p))


@cache
def name_at(address: int) -> str:
    """The function at `address`, as `library:symbol`. The symbol is empty if it is not exported."""
    place = _SymbolInfo()
    # A return address can lie just past the end of its function.
    _dladdr()(c_void_p(address - 1), byref(place))
    return f"{os.path.basename(os.fsdecode(place.file or b''))}:{os.fsdecode(place.symbol or b'')}"


@cache
def _dladdr() -> "ctypes._NamedFuncPointer":
    return ctypes.CDLL(None).dladdr
