"""How far a rank has got, written often, so that one which hangs can be told from its victims."""

import _thread
import os
import pickle
import sys
import time
from pathlib import Path

from truelap.backends.pytorch import hookpoints
from truelap.core.log import tolerating
from truelap.system import rank_identity
from truelap.watching.journal import COMMUNICATION, Beat
from truelap.watching.recorder import Recorder
from truelap.watching.startup.run_folder import BEAT

_PERIOD = 0.25


class Heartbeat:
    def __init__(self, folder: str, recorder: Recorder, started: float) -> None:
        self._path = os.path.join(folder, f"{os.getpid()}{BEAT}")
        self._recorder, self._started = recorder, started
        self._counts, self._since = (-1, 0), time.monotonic()
        self._stopping = _thread.allocate_lock()
        self._beating = _thread.allocate_lock()
        self._stopping.acquire()
        self._beat()
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        """Waits for a beat that is under way, which may be holding the process group."""
        if self._stopping.locked():
            self._stopping.release()
            self._beating.acquire(timeout=1)

    def _run(self) -> None:
        with self._beating, tolerating("writing the heartbeat"):
            while not self._stopping.acquire(timeout=_PERIOD) and self._recorder.thread:
                self._beat()

    def _beat(self) -> None:
        recorder, now = self._recorder, time.monotonic()
        identity, groups = (
            recorder.identity or rank_identity.from_environment(),
            hookpoints.collectives_by_group(),
        )
        # Smaller groups need not keep pace with each other.
        shared = sum(n for group, n in groups.items() if identity and group.size() == identity.size)
        begun = max(self._counts[0], shared if groups or recorder.joining else -1)
        if (counts := (begun, sum(recorder.counts.values()))) != self._counts:
            self._counts, self._since = counts, now
        frame = sys._current_frames().get(recorder.thread or 0)
        if identity:
            beat = Beat(
                identity,
                self._started,
                *counts,
                communicating=recorder.phase == COMMUNICATION,
                stalled=now - self._since,
                place=frame and recorder.loop.place_of(frame),
            )
            Path(f"{self._path}.new").write_bytes(pickle.dumps(beat))
            os.replace(f"{self._path}.new", self._path)
