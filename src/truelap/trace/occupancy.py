"""How many of a kernel's warps a multiprocessor can hold, and which resource caps them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truelap.core.units import Word
from truelap.trace.model import Activity

WARP = 32  # threads
SCHEDULERS = 4  # in a multiprocessor; each has its own warps, and a quarter of the registers
_REGISTER_UNIT = 256  # a warp gets its registers in multiples of this
_SHARED_UNIT = 128  # bytes; a block gets its shared memory in multiples of this


class OccupancyCap(Word):
    THREADS = "threads"  # the multiprocessor has no room for another block's threads
    BLOCKS = "blocks"  # it holds only so many blocks, however small they are
    REGISTERS = "registers"
    SHARED_MEMORY = "shared memory"


@dataclass(frozen=True)
class Multiprocessors:
    """How many a GPU has, and the most that each of them holds at a time."""

    count: int
    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_shared_bytes: int  # of those, what the driver takes for each block


@dataclass(frozen=True)
class Residency:
    """What one multiprocessor can hold of a launch."""

    blocks: int
    warps: int
    occupancy: float  # those warps, as a share of the most for any kernel
    cap: OccupancyCap


def multiprocessors_of(card: Mapping[str, Any]) -> Multiprocessors | None:
    """`card` is one of the GPUs in a result's environment."""
    each = card.get("each_multiprocessor")
    return Multiprocessors(card["multiprocessors"], **each) if each else None


def residency(launch: Activity, gpu: Multiprocessors) -> Residency:
    warps = _rounded_up(launch.threads, WARP) // WARP
    blocks_by = {
        OccupancyCap.THREADS: gpu.threads // WARP // warps,
        OccupancyCap.BLOCKS: gpu.blocks,
    }
    if registers := _rounded_up(WARP * launch.registers, _REGISTER_UNIT):
        for_a_scheduler = gpu.registers // SCHEDULERS // registers
        blocks_by[OccupancyCap.REGISTERS] = SCHEDULERS * for_a_scheduler // warps
    if shared := _rounded_up(launch.shared_bytes + gpu.reserved_shared_bytes, _SHARED_UNIT):
        blocks_by[OccupancyCap.SHARED_MEMORY] = gpu.shared_bytes // shared
    cap = min(blocks_by, key=blocks_by.__getitem__)
    blocks = max(1, blocks_by[cap])  # the kernel has run, so one block fits
    return Residency(blocks, blocks * warps, blocks * warps * WARP / gpu.threads, cap)


def local_bytes(launch: Activity, for_any_kernel: int, gpu: Multiprocessors) -> int:
    """A thread's local memory. The driver reserves it for all the threads that the GPU can hold."""
    return max(0, launch.local_reserved_bytes - for_any_kernel) // (gpu.count * gpu.threads)


def _rounded_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
