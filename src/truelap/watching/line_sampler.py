"""Sampling which source line the loop's thread is running, from a background thread."""

import _thread
import sys
import time

from truelap.introspect.other_threads import frame_of
from truelap.watching.recorder import Recorder
from truelap.watching.step_clock import fail_safe

_SHORTEST_PERIOD = 2e-3  # seconds between samples early in a run
_SAMPLES_IN_A_STEP = 50  # while the GPU is traced, so that one falls in each wait that matters
_TRACED_PERIOD = 2.5e-4  # seconds between those at least, as each slows the loop
_LONGEST_PERIOD = 25e-3  # seconds between samples late in a run, which has many already
_PERIOD_AT_REST = 0.05  # seconds between samples while "other" is too small to matter
_SAMPLES_PER_AGE = 200  # the period is the run's age over this, within the bounds above
_GOLDEN = 0.6180339887  # jitters the period; its multiples never fall into step with a loop
_QUICK_SWITCH = 2e-4  # seconds; a GIL switch interval that lets short Python lines be sampled
_LATE = 1e-3  # seconds; a sample that is this late probably had to wait for the GIL


class LineSampler:
    """Samples less often as the run ages. The program cannot see its thread in `threading`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.fail = recorder, recorder.fail
        self._usual_switch: float | None = None
        self._last_step: object = None
        self._running, self._finished = _thread.allocate_lock(), _thread.allocate_lock()
        self._running.acquire()
        self._finished.acquire()
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        self._running.release()
        self._finished.acquire(timeout=1)

    def _run(self) -> None:
        began = last = time.perf_counter()
        jitter = paused = 0.0
        try:
            while True:
                period = self._period(last - began)
                jitter = (jitter + _GOLDEN) % 1
                pause = period * (0.5 + jitter)
                if self._running.acquire(timeout=pause):
                    return
                now = time.perf_counter()
                # No sample can be taken during a collection, and the next line is not to blame.
                earlier, paused = paused, self._recorder.in_overheads
                self._sample(max(0.0, now - last - (paused - earlier)))
                self._set_switching(late=now - last > pause + _LATE)
                last = now
        finally:
            self.restore_switching()
            self._finished.release()

    def _period(self, age: float) -> float:
        """Seconds until the next sample. Each takes the GIL from the loop, so they are kept few."""
        if (windows := self._recorder.windows) and windows.wants_samples:
            wanted = max(_TRACED_PERIOD, windows.step_length / _SAMPLES_IN_A_STEP)
            return min(wanted, _SHORTEST_PERIOD)
        if self._is_at_rest():
            return _PERIOD_AT_REST
        return min(max(age / _SAMPLES_PER_AGE, _SHORTEST_PERIOD), _LONGEST_PERIOD)

    def _is_at_rest(self) -> bool:
        return self._recorder.is_light or not self._recorder.journal.other_is_large()

    @fail_safe
    def _sample(self, seconds: float) -> None:
        recorder, windows = self._recorder, self._recorder.windows
        window = windows.samples if windows else None
        step, phase, now = recorder.step, recorder.phase, recorder.now()
        if step is self._last_step:  # the loop may have ended, with short steps still to write
            recorder.journal.write_waiting()
        self._last_step = step
        frame = frame_of(recorder.thread)
        if frame is None or (place := recorder.loop.place_of(frame, phase)) is None:
            return
        # Into a new dict, because the loop's thread may be reading the old one.
        step.places = {**step.places, place: step.places.get(place, 0.0) + seconds}
        if window is not None:
            window.append((now, place))

    def _set_switching(self, late: bool) -> None:
        """Shorten the GIL's switch interval if needed: its usual 5 ms hides shorter lines."""
        if self._is_at_rest():
            self.restore_switching()
        elif late and self._usual_switch is None:
            self._usual_switch = sys.getswitchinterval()
            sys.setswitchinterval(_QUICK_SWITCH)

    def restore_switching(self) -> None:
        usual, self._usual_switch = self._usual_switch, None
        if usual is not None and abs(sys.getswitchinterval() - _QUICK_SWITCH) < 2e-6:
            sys.setswitchinterval(usual + 1e-7)  # Python rounds it down to microseconds
