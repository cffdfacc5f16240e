"""How much CPU this process may use, and how long a thread waits for a core or for the GIL."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from truelap.system.environment import usable_cores

_NAP = 3e-4  # seconds of sleep; long enough for a busy thread to take the GIL
_LONG_NAP = 0.02  # seconds of sleep; long enough for that thread to get a core when all are taken
_LATE = 2e-3  # seconds of oversleeping that suggest the GIL, which a busy thread keeps for 5 ms
_BUSY_CPU_TIME = 5e-4  # seconds of CPU that other threads must use during the naps to be blamed
_MAJORITY = 3  # naps that must agree (best of five), so that one stall decides nothing


class ThreadTimes:
    """Linux's scheduler statistics for the thread that creates this object."""

    def __init__(self) -> None:
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def read(self) -> tuple[float, float] | None:
        """Seconds on a core, and seconds ready to run but without one."""
        if self._file is None:
            return None
        try:
            ran, queued, *_ = os.pread(self._file, 64, 0).split()
        except (OSError, ValueError):  # the thread has ended
            return None
        return int(ran) / 1e9, int(queued) / 1e9

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def _is_runnable(thread: int) -> bool:
    """Whether a thread of this process is running, or ready to run, according to Linux."""
    with suppress(OSError):
        status = Path(f"/proc/self/task/{thread}/stat").read_bytes()
        return status.rpartition(b") ")[2].startswith(b"R")
    return False


def cores(root: Path = Path("/")) -> float:
    """How many cores this process may use: the least of its affinity and its cgroups' quotas."""
    return min([usable_cores() or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[float]:
    for folder, is_first_version in control_groups("cpu", root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_first_version else ("cpu.max",)
        with suppress(OSError, ValueError):  # also for "max", which is no limit
            quota, period = " ".join((folder / f).read_text() for f in files).split()
            if int(quota) > 0 and int(period) > 0:
                yield int(quota) / int(period)


def control_groups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of the cgroups that can limit this process, and whether each is of version 1."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            # Any ancestor can set a limit, and a container sees its own group as the root.
            for part in (Path(group), *Path(group).parents):
                inside = str(part).lstrip("/")
                yield root / "sys/fs/cgroup" / controllers / inside, bool(controllers)


def wait_for_gil() -> float | None:
    """How long a thread waits for the GIL after a short sleep; None if no other thread hogs it.

    A call that releases the GIL, as those of NumPy and PyTorch do, then waits as long.
    """
    others = [t.native_id for t in threading.enumerate() if t is not threading.current_thread()]
    if not others:
        return None
    wait = _gil_wait_after(_NAP)
    # On a crowded machine a short nap is over before a busy thread gets a core.
    if wait is None and any(_is_runnable(thread) for thread in others if thread):
        return _gil_wait_after(_LONG_NAP)
    return wait


def _gil_wait_after(nap: float) -> float | None:
    slow, quick = list[float](), list[float]()
    cpu_before = _cpu_of_other_threads()
    with closing(ThreadTimes()) as times:
        while max(len(slow), len(quick)) < _MAJORITY:
            late = _oversleep(nap, times)
            (slow if late > _LATE else quick).append(late)
    # A coarse timer or a stalled virtual machine makes naps late too, while the threads are idle.
    others_ran = _cpu_of_other_threads() - cpu_before > _BUSY_CPU_TIME
    return min(slow) if others_ran and len(slow) == _MAJORITY else None


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


def _oversleep(nap: float, times: ThreadTimes) -> float:
    """How late a sleep ends, less any wait for a core, which is another process's doing."""
    before, began = times.read(), time.perf_counter()
    time.sleep(nap)
    late, after = time.perf_counter() - began - nap, times.read()
    return late - (after[1] - before[1] if before and after else 0.0)
