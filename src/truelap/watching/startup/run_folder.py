"""The folder through which the processes of a script report to `truelap run`."""

import os
import pickle
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from truelap.watching.journal import Entry, Heartbeat, Journal

# A run's folder has files named by pid: a journal, a rank's heartbeat, a child's exit status, and
# a sign that --steps has stopped the process.
JOURNAL, HEARTBEAT, STATUS, STOPPED = ".journal", ".beat", ".status", ".stopped"


class JournalFile:
    """One process's journal file, which is created when the first entry is written."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, f"{os.getpid()}-{os.urandom(4).hex()}{JOURNAL}")
        self._file: int | None = None

    def write(self, entry: Entry) -> None:
        if self._file is None:
            self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(self._file, pickle.dumps(entry, 4))


def stop_program(folder: str | Path) -> NoReturn:
    """End this process, and leave the sign that it was stopped on purpose."""
    with suppress(OSError):
        Path(folder, f"{os.getpid()}{STOPPED}").touch()
    raise SystemExit(0)


def heartbeats(folder: Path) -> dict[int, Heartbeat]:
    paths = folder.glob(f"*{HEARTBEAT}")
    return {int(path.stem): pickle.loads(path.read_bytes()) for path in paths}


def journals(folder: Path, statuses: Mapping[int, int], is_running: bool = False) -> list[Journal]:
    """The journal of each process, with its heartbeat and its exit status added."""
    found = defaultdict[int, Journal](Journal)
    for path in sorted(folder.glob(f"*{JOURNAL}")):
        journal = found[int(path.stem.partition("-")[0])]
        # The folder is private, so unpickling is safe. A kill may have cut the last entry short.
        with open(path, "rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                journal.add(pickle.load(file))
        journal.facts.silent = time.time() - path.stat().st_mtime if is_running else 0.0
    for pid, heartbeat in heartbeats(folder).items():
        found[pid].facts.heartbeat = heartbeat
    for pid, journal in found.items():
        journal.facts.pid, journal.facts.status = pid, statuses.get(pid)
        with suppress(OSError, ValueError):
            journal.facts.status = int((folder / f"{pid}{STATUS}").read_text())
        journal.facts.stopped = (folder / f"{pid}{STOPPED}").exists()
    return list(found.values())
