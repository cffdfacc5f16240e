"""Watching a process that `truelap run` or `truelap scale` started, directly or not."""

import atexit
import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from truelap.core.log import tolerating
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches
from truelap.system import rank_identity
from truelap.system.rank_identity import Identity
from truelap.watching import session
from truelap.watching.journal import DATA, Entry, Fact, JournalledFacts, ProcessFacts
from truelap.watching.startup import boot
from truelap.watching.startup.heartbeat import HeartbeatWriter
from truelap.watching.startup.run_folder import HEARTBEAT, STATUS, JournalFile, stop_program

# Where torchrun and torch.multiprocessing learn how a rank has ended.
_EXIT_POLLS = {
    "torch.distributed.elastic.multiprocessing": "subprocess:Popen.poll",
    "multiprocessing.popen_fork": "multiprocessing.popen_fork:Popen.poll",
}


def begin(folder: str, limit: int, began: float) -> None:
    _Process(folder, limit).watch(began)
    for module, path in _EXIT_POLLS.items():
        when_imported(module, partial(Patches().wrap, path, partial(_noting_status, folder)))


def _noting_status(folder: str, poll: Function) -> Function:
    def hook(child: Any, *args: Any, **kwargs: Any) -> Any:
        known = child.returncode is not None
        status = poll(child, *args, **kwargs)
        if status is not None and not known and Path(folder, f"{child.pid}{HEARTBEAT}").exists():
            with suppress(OSError):
                Path(folder, f"{child.pid}{STATUS}").write_text(str(status))
        return status

    return hook


class _Process:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._forks_a_worker = False
        self._finalizer: Any = None
        self._heartbeat: HeartbeatWriter | None = None
        atexit.register(self._finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def watch(self, began: float) -> None:
        self._journal, self._began, self._written = JournalFile(self._folder), began, False
        self._session = session.Session(
            self._write, self._limit, partial(stop_program, self._folder)
        )
        self._session.recorder.is_light = bool(os.environ.get(boot.LIGHT))
        if rank_identity.from_environment():
            self._start_heartbeat()

    def _start_heartbeat(self) -> None:
        if self._heartbeat is None:
            self._heartbeat = HeartbeatWriter(self._folder, self._session.recorder, self._began)

    def _write(self, entry: Entry) -> None:
        if not self._written:
            self._written = True
            facts: ProcessFacts = JournalledFacts(self._journal.write)
            facts.started_at, facts.script = self._began, os.path.basename(next(iter(sys.argv), ""))
        # A child of multiprocessing ends without `atexit`, and begins by dropping its finalizers.
        util = sys.modules.get("multiprocessing.util")
        if util and session.current and not (self._finalizer and self._finalizer.still_active()):
            self._finalizer = util.Finalize(None, self._finish, exitpriority=100)
        self._journal.write(entry)
        if isinstance(entry, Fact) and isinstance(entry.value, Identity):
            self._start_heartbeat()

    def _finish(self) -> None:
        with tolerating("ending the watch"):
            if self._heartbeat:
                self._heartbeat.stop()
            self._session.stop()

    def _before_fork(self) -> None:
        watching = session.current is self._session
        self._forks_a_worker = not watching or self._session.recorder.phase == DATA

    def _after_fork(self) -> None:
        """Watch a forked child anew, as it may be a rank, unless it is a loader's worker."""
        self._heartbeat = None
        if not self._forks_a_worker:
            with tolerating("watching a forked process"):
                self.watch(time.monotonic())
