"""Writing a rank's progress to a file, to tell a rank that hangs from those that wait for it."""

import _thread
import os
import pickle
import time
from pathlib import Path

from truelap.backends.pytorch import hookpoints
from truelap.core.log import tolerating
from truelap.introspect.other_threads import frame_of
from truelap.system import rank_identity
from truelap.watching.journal import COMMUNICATION, Heartbeat
from truelap.watching.recorder import Recorder
from truelap.watching.startup.run_folder import HEARTBEAT

_PERIOD = 0.25  # seconds between heartbeats, well below the second that counts as a stall


class HeartbeatWriter:
    def __init__(self, folder: str, recorder: Recorder, started: float) -> None:
        self._path = os.path.join(folder, f"{os.getpid()}{HEARTBEAT}")
        self._recorder, self._started = recorder, started
        self._counts, self._since = (-1, 0), time.monotonic()
        self._stopping = _thread.allocate_lock()
        self._running = _thread.allocate_lock()
        self._stopping.acquire()
        self._write()
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        """Stop the thread, and wait for a write under way, which may hold the process group."""
        if self._stopping.locked():
            self._stopping.release()
            self._running.acquire(timeout=1)

    def _run(self) -> None:
        with self._running, tolerating("writing the heartbeat"):
            while not self._stopping.acquire(timeout=_PERIOD) and self._recorder.thread:
                self._write()

    def _write(self) -> None:
        recorder, now = self._recorder, time.monotonic()
        identity = recorder.identity or rank_identity.from_environment()
        groups = hookpoints.collectives_by_group()
        # Only groups of all ranks count, since smaller ones can differ in their collectives.
        shared = sum(n for group, n in groups.items() if identity and group.size() == identity.size)
        begun = max(self._counts[0], shared if groups or recorder.joining else -1)
        if (counts := (begun, sum(recorder.counts.values()))) != self._counts:
            self._counts, self._since = counts, now
        frame = frame_of(recorder.thread)
        if identity:
            communicating = recorder.phase == COMMUNICATION
            stalled = now - self._since
            place = frame and recorder.loop.place_of(frame)
            heartbeat = Heartbeat(identity, self._started, *counts, communicating, stalled, place)
            Path(f"{self._path}.new").write_bytes(pickle.dumps(heartbeat))
            os.replace(f"{self._path}.new", self._path)
