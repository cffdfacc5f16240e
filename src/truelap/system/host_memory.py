"""How much of the host's memory this process has, and how much more it can get."""

import os
from contextlib import suppress
from pathlib import Path

from truelap.system.cpu import control_groups


class ResidentMemory:
    """Linux's count of this process's memory, quick enough to read between steps."""

    def __init__(self) -> None:
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open("/proc/self/statm", os.O_RDONLY)

    def read(self) -> int:
        """Bytes, or 0 if not known. Mapped files are left out, as the system can take them back."""
        if self._file is None:
            return 0
        _, resident, of_files, *_ = os.pread(self._file, 128, 0).split()
        return (int(resident) - int(of_files)) * os.sysconf("SC_PAGE_SIZE")

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


def spare_bytes(root: Path = Path("/")) -> int:
    """The machine's available memory, or less if a container's limit comes first."""
    import psutil

    spare = [int(psutil.virtual_memory().available)]
    for folder, is_first_version in control_groups("memory", root):
        limit, used = ("limit_in_bytes", "total_rss") if is_first_version else ("max", "anon")
        with suppress(OSError, ValueError, KeyError):  # also for "max", which is no limit
            figures = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            spare.append(int((folder / f"memory.{limit}").read_text()) - int(figures[used]))
    return max(0, min(spare))
