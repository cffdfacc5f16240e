"""Watching a process that `truelap run` started, directly or not."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from truelap.watching import session
from truelap.watching.boot import STOPPED
from truelap.watching.journal import DATA, Entry, Fact, JournalFile


def begin(folder: str, limit: int, began: float) -> None:
    _Process(folder, limit, began).watch()


class _Process:
    def __init__(self, folder: str, limit: int, began: float) -> None:
        self._folder, self._limit, self._began = folder, limit, began
        self._forks_a_worker = False
        self._finalizer: Any = None
        atexit.register(self._finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def watch(self) -> None:
        self._journal, self._written = JournalFile(self._folder), False
        self._session = session.Session(self._write, self._limit, self._stop_program)

    def _write(self, entry: Entry) -> None:
        if not self._written:
            self._written = True
            self._journal.write(Fact("started at", self._began))
        # A child of multiprocessing ends without `atexit`, and begins by dropping its finalizers.
        tools = sys.modules.get("multiprocessing.util")
        if tools and session.current and not (self._finalizer and self._finalizer.still_active()):
            self._finalizer = tools.Finalize(None, self._finish, exitpriority=100)
        self._journal.write(entry)

    def _stop_program(self) -> None:
        with suppress(OSError):
            Path(self._folder, f"{os.getpid()}{STOPPED}").touch()
        raise SystemExit(0)

    def _finish(self) -> None:
        with suppress(Exception):
            self._session.stop()

    def _before_fork(self) -> None:
        watching = session.current is self._session
        self._forks_a_worker = not watching or self._session.recorder.phase == DATA

    def _after_fork(self) -> None:
        """The session has let go by now. A child that is no loader's worker may be a rank."""
        if not self._forks_a_worker:
            with suppress(Exception):
                self.watch()
