"""How much CPU this process may use, and how long a thread has waited for it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from truelap.system.environment import usable_cores


class ThreadTimes:
    """Linux's account of the thread that made this."""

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


def wants_a_core(thread: int) -> bool:
    """Whether Linux has this thread of ours running, or ready to."""
    with suppress(OSError):
        status = Path(f"/proc/self/task/{thread}/stat").read_bytes()
        return status.rpartition(b") ")[2].startswith(b"R")
    return False


def cores(root: Path = Path("/")) -> float:
    """The least of the affinity and the container's quotas."""
    return min([usable_cores() or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[float]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Any ancestor can set a limit, and a container sees its own group as the root.
            for part in (Path(group), *Path(group).parents):
                folder = root / "sys/fs/cgroup" / controllers / str(part).lstrip("/")
                files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
                with suppress(OSError, ValueError):  # also for "max", which is no limit
                    quota, period = " ".join((folder / f).read_text() for f in files).split()
                    if int(quota) > 0 and int(period) > 0:
                        yield int(quota) / int(period)
