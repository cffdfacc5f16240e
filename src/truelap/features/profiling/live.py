"""Profiling a few steps of a running script, in the process that runs them."""

import atexit
import os
import pickle
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from truelap.backends import devices, pytorch
from truelap.backends.backend import Backend
from truelap.backends.pytorch import hookpoints
from truelap.backends.pytorch.landmarks import is_out_of_memory
from truelap.core.errors import Unavailable
from truelap.core.estimate import Estimate, estimate
from truelap.core.log import tolerating
from truelap.features.profiling import failure
from truelap.features.profiling.analysis import conclude
from truelap.features.profiling.model_names import ModelNames
from truelap.features.profiling.parent import EXCUSE, PROFILE
from truelap.features.profiling.peak import MemoryWatch
from truelap.features.profiling.recording import (
    CountedSteps,
    TimedSteps,
    counting_steps,
    timing_steps,
    without_full_collections,
)
from truelap.features.profiling.result import Profile
from truelap.watching import session
from truelap.watching.journal import EVALUATION, TRAINING, UPDATES
from truelap.watching.startup.run_folder import STOPPED

_UNDISTURBED = 3  # updates of the optimizer, or without one, steps
_MOST_WINDOWS = 8  # of undisturbed steps, while the script still compiles or takes more memory
_MOST_ACCUMULATED = 64  # steps to wait for an update

_Steps = Generator[None, None, int]  # it is resumed at the end of each step, and counts them


def begin(folder: str, skip: int, began: float) -> None:
    """Called in each process of the script, as it imports PyTorch."""
    live = LiveProfile(Path(folder), skip)
    atexit.register(live.at_exit)
    earlier = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, *rest: object) -> None:
        with tolerating("describing the error"):
            live.on_error(error)
        earlier(kind, error, error.__traceback__)

    sys.excepthook = excepthook


class LiveProfile(session.Session):
    """Uses the hooks of `truelap run` only to learn where steps end."""

    def __init__(self, folder: Path, skip: int) -> None:
        super().__init__(lambda entry: None, find_probe=lambda index: None)
        self._folder, self._skip, self._pid = folder, skip, os.getpid()
        self._names, self._kind, self._seen = ModelNames(), "", 0
        self._plan: _Steps | None = None
        self._step, self._updated = self.recorder.step, False
        self._other_bytes = 0
        self._is_done = False

    def _on_step(self, steps: int) -> float:
        recorder, ended = self.recorder, self._step
        self._step, self._updated, self._seen = recorder.step, bool(ended.sums[UPDATES]), steps
        if not steps:
            self._note_other_bytes()
        elif ended.kind == recorder.main and self._counts_towards_limit():
            if recorder.main != self._kind:  # as when training follows validation
                self._close()
                self._kind, self._plan = recorder.main, self._run()
            try:
                next(self._plan or iter(()))
            except StopIteration:
                self._stop_script()
        return 0

    def _note_other_bytes(self) -> None:
        if in_use := failure.bytes_in_use():
            self._names.look_around(sys._getframe())
            self._other_bytes = max(0, in_use - sum(failure.lasting_bytes(self._names).values()))

    def _cycle(self) -> _Steps:
        """Let steps pass up to the optimizer's next update, so that accumulation counts whole."""
        accumulates = self._kind == TRAINING and hookpoints.has_optimizer()
        for count in range(1, _MOST_ACCUMULATED):
            yield
            if self._updated or not accumulates:
                return count
        return _MOST_ACCUMULATED - 1

    def _run(self) -> _Steps:
        while self._seen < self._skip:
            yield
        if not self._updated and self._kind == TRAINING:
            yield from self._cycle()
        backend, gpu = devices.in_use(), failure.current_gpu()
        step, unsteady = yield from self._undisturbed(backend)
        with without_full_collections():
            return (yield from self._profile(backend, gpu, step, unsteady))

    def _profile(self, backend: Backend, gpu: int | None, step: Estimate, unsteady: str) -> _Steps:
        memory = None if gpu is None else MemoryWatch(self._names, gpu)
        with timing_steps(backend, self._names, memory, live=True) as timed:
            yield from self._timed_cycle(timed)
            if timed.has_room or pytorch.rank_and_size():
                yield from self._timed_cycle(timed)

        def save(counted: CountedSteps | str) -> None:
            made = conclude(self._name(), step, (timed, counted), self._names, backend)
            made.methods.update({"steps": unsteady} if unsteady else {})
            self._save(made)

        save("the script ended before they could be counted")  # in case it ends, or fails
        on_cpu = None if memory else MemoryWatch(self._names, None)
        try:
            with counting_steps(self._names, on_cpu, live=True) as counted:
                counted.steps = yield from self._cycle()
        except Unavailable as error:
            save(str(error))
        else:
            save(counted)
        return self._seen

    def _timed_cycle(self, timed: TimedSteps) -> _Steps:
        cycle, count = self._cycle(), 0
        for count, _ in enumerate(cycle, 1):  # noqa: B007
            timed.begin_step()
            yield
            timed.end_step()
        return count

    def _undisturbed(self, backend: Backend) -> Generator[None, None, tuple[Estimate, str]]:
        """The time of a step once steps are steady, and what they still did if they never were."""
        in_step = pytorch.rank_and_size() is not None  # ranks must all stop at the same step
        for window in range(_MOST_WINDOWS):
            counters, validated = backend.counters(), self.recorder.counts[EVALUATION]
            backend.wait()
            times, since = list[float](), time.perf_counter()
            for _ in range(_UNDISTURBED):
                steps = yield from self._cycle()
                now = time.perf_counter()
                times, since = [*times, *[(now - since) / steps] * steps], now
            backend.wait()
            doing = [what for what, count in backend.counters().items() if count != counters[what]]
            doing += ["validating"] * (
                self._kind == TRAINING and validated != self.recorder.counts[EVALUATION]
            )
            if window if in_step else not doing:
                break
        if backend.asynchronous:  # the host runs ahead, so only the steps together have a length
            times = [fmean(times) + (time.perf_counter() - since) / len(times)]
        return estimate(times), f"they were still {' and '.join(doing)}" if doing else ""

    def _name(self) -> str:
        group = pytorch.rank_and_size()
        return f"rank {group[0]}" if group and group[1] > 1 else ""

    def _save(self, profile: Profile) -> None:
        self._is_done = True
        (self._folder / f"{os.getpid()}{PROFILE}").write_bytes(pickle.dumps(profile))

    def _close(self) -> None:
        plan, self._plan = self._plan, None
        if plan:
            plan.close()

    def _stop_script(self) -> None:
        self.stop()
        (self._folder / f"{os.getpid()}{STOPPED}").touch()
        raise SystemExit(0)

    def on_error(self, error: BaseException) -> None:
        if is_out_of_memory(error) and not self._is_done and os.getpid() == self._pid:
            self._save(failure.failed_profile(self._name(), error, self._names, self._other_bytes))

    def at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        with tolerating("ending the profile"):
            self._close()
        error = self.recorder.journal.facts.fault
        with suppress(OSError):
            if not self._is_done and (error or self._seen):
                (self._folder / f"{os.getpid()}{EXCUSE}").write_text(error or str(self._seen))
