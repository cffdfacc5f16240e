"""A reading of the process's memory and of its use of the CPU."""

import time
from typing import NamedTuple

from truelap.backends import cupy, pytorch
from truelap.system.cpu import ThreadTimes
from truelap.system.host_memory import ResidentMemory


class Vitals(NamedTuple):
    """All but the memory in use are totals, of which only differences have a meaning."""

    done: int  # the steps or calls so far
    time: float
    host_bytes: int  # resident
    gpu_bytes: int  # in PyTorch's and CuPy's arrays
    retries: int  # allocations that PyTorch tried again after it had emptied its cache
    cpu: float  # CPU seconds of the whole process
    own_cpu: float  # those of the thread that takes the readings
    queued: float  # seconds for which that thread waited for a core


class VitalsReader:
    """For use in the thread that creates it."""

    def __init__(self) -> None:
        self.times, self._memory = ThreadTimes(), ResidentMemory()

    def read(self, done: int, now: float, gpu: str | None) -> Vitals:
        in_use, retries = pytorch.allocator_state(gpu) if gpu else (0, 0)
        _, queued = self.times.read() or (0.0, 0.0)
        return Vitals(
            done=done,
            time=now,
            host_bytes=self._memory.read(),
            gpu_bytes=in_use + (cupy.bytes_in_use() if gpu else 0),
            retries=retries,
            cpu=time.process_time(),
            own_cpu=time.thread_time(),
            queued=queued,
        )

    def close(self) -> None:
        self.times.close()
        self._memory.close()
