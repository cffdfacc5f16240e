"""Profiling a few steps of a running script, in the process that runs them."""

import atexit
import os
import pickle
import sys
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from truelap.backends import devices, pytorch
from truelap.backends.backend import Backend
from truelap.backends.pytorch import hookpoints
from truelap.backends.pytorch.landmarks import is_out_of_memory
from truelap.core.collector import without_full_collections
from truelap.core.errors import Unavailable, first_line
from truelap.core.estimate import Estimate, estimate
from truelap.core.log import log, tolerating
from truelap.features.kernels import replays
from truelap.features.profiling import failure, operator_limits
from truelap.features.profiling.analysis import conclude
from truelap.features.profiling.model_names import ModelNames
from truelap.features.profiling.parent import EXCUSE, EXPLAIN, PROFILE
from truelap.features.profiling.peak import MemoryWatch
from truelap.features.profiling.recording import (
    CountedSteps,
    counting_steps,
    timing_steps,
)
from truelap.features.profiling.result import Profile
from truelap.watching import session
from truelap.watching.journal import DATA, EPOCH_START, TRAINING, UPDATES
from truelap.watching.startup.run_folder import stop_program

# In cycles: the steps up to an update of the optimizer or, without one, single steps.
_UNDISTURBED, _MOST_UNDISTURBED, _PROFILED = 3, 16, 2
_MOST_TRIES = 6  # cycles, for finding plain ones to profile or to count
_MOST_WINDOWS = 8  # of undisturbed cycles, while the script still compiles or takes more memory
_MOST_ACCUMULATED = 64  # steps to wait for an update

_Plan = Generator[None, None, None]  # it is resumed at the end of each step
_Action = Callable[[], object]


class _Cycle(NamedTuple):
    steps: int
    seconds: float
    data: float  # the seconds of those in fetching batches
    is_plain: bool  # False if it held validation or the start of an epoch


class _Undisturbed(NamedTuple):
    step: Estimate
    data_wait: float | None
    unsteady: str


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
        self._plan: _Plan | None = None
        self._step = self._ended = self.recorder.step
        self._disturbed = 0  # steps of another kind, and starts of epochs
        self._other_bytes = 0
        self._is_done = False

    def _on_step(self, steps: int) -> float:
        recorder, ended = self.recorder, self._step
        self._step, self._seen = recorder.step, steps
        if not steps:
            self._note_other_bytes()
        elif ended.kind != recorder.main:
            self._disturbed += 1
        elif self._counts_towards_limit():
            self._ended = ended
            self._disturbed += ended.label == EPOCH_START
            if recorder.main != self._kind:  # as when training follows validation
                self._close()
                self._kind, self._plan = recorder.main, self._run()
            try:
                next(self._plan or iter(()))
            except StopIteration:
                self._stop_script()
            except Exception as error:  # the script might otherwise run for days
                log("profiling failed", error)
                recorder.journal.facts.fault, self._is_done = first_line(error), False
                (self._folder / f"{os.getpid()}{PROFILE}").unlink(missing_ok=True)
                self._stop_script()
        return 0

    def _note_other_bytes(self) -> None:
        if in_use := failure.bytes_in_use():
            self._names.look_around(sys._getframe())
            self._other_bytes = failure.other_bytes(in_use, self._names)

    def _cycle(
        self, before: _Action = bool, after: _Action = bool
    ) -> Generator[None, None, _Cycle]:
        """Let steps pass up to the optimizer's next update, so that accumulation counts whole."""
        accumulates = self._kind == TRAINING and hookpoints.has_optimizer()
        began, disturbed, steps, data = time.perf_counter(), self._disturbed, 0, 0.0
        while steps < _MOST_ACCUMULATED:
            before()
            yield
            after()
            steps, data = steps + 1, data + self._ended.sums[DATA]
            if self._ended.sums[UPDATES] or not accumulates:
                break
        return _Cycle(steps, time.perf_counter() - began, data, disturbed == self._disturbed)

    def _run(self) -> _Plan:
        while self._seen < self._skip:
            yield
        if not self._ended.sums[UPDATES] and self._kind == TRAINING:
            yield from self._cycle()
        backend = devices.in_use()
        undisturbed = yield from self._undisturbed(backend)
        with without_full_collections():
            yield from self._profile(backend, undisturbed)

    def _profile(self, backend: Backend, undisturbed: _Undisturbed) -> _Plan:
        gpu, names = failure.current_gpu(), self._names
        memory = None if gpu is None else MemoryWatch(names, gpu)
        with timing_steps(backend, names, memory, live=True) as timed:
            done = steps = 0
            for tries_left in reversed(range(_MOST_TRIES)):
                cycle = yield from self._cycle(timed.begin_step, timed.end_step)
                if not cycle.is_plain and (tries_left or done):
                    del timed.spans[-cycle.steps :]
                    continue
                done, steps = done + 1, cycle.steps
                if done == _PROFILED or not (timed.has_room or pytorch.rank_and_size()):
                    break
        explains = (self._folder / EXPLAIN).exists()
        last = operator_limits.last_steps(timed, steps, backend) if explains else None
        to_explain = backend if last and not last.why_no_limits else None

        def save(counted: CountedSteps | str) -> None:
            step, data_wait, unsteady = undisturbed
            made = conclude(self._name(), step, (timed, counted), names, backend, data_wait, last)
            self._save(
                replace(made, methods=made.methods | ({"steps": unsteady} if unsteady else {}))
            )

        save("the script ended before the step that counts")  # in case it ends, or fails
        try:
            for _ in range(_MOST_TRIES):
                on_cpu = None if memory else MemoryWatch(names, None)
                with counting_steps(timed, names, on_cpu, to_explain, live=True) as counted:
                    cycle = yield from self._cycle()
                if cycle.is_plain:
                    break
            outcome: CountedSteps | str = replace(counted, steps=cycle.steps)
        except Unavailable as error:
            outcome = str(error)
        save(outcome)
        if last and to_explain and last.replayed.chosen:
            with replays.reading_counters(backend, last.replayed):
                yield from self._cycle()
            save(outcome)

    def _undisturbed(self, backend: Backend) -> Generator[None, None, _Undisturbed]:
        """Time some steps once they are steady, or say what they still did if they never were."""
        in_step = pytorch.rank_and_size() is not None  # ranks must all stop at the same step
        workers = max(self._ended.loaders.values(), default=0)  # which deliver in bursts
        for window in range(_MOST_WINDOWS):
            wanted = max(_UNDISTURBED, min(2 * workers, _MOST_UNDISTURBED) >> window // 2)
            counters, cycles = backend.counters(), list[_Cycle]()
            backend.wait()
            while len(cycles) < wanted and all(cycle.is_plain for cycle in cycles):
                cycles.append((yield from self._cycle()))
            began = time.perf_counter()
            backend.wait()
            doing = [what for what, count in backend.counters().items() if count != counters[what]]
            doing += [] if cycles[-1].is_plain else ["interrupted by validation or new epochs"]
            if (window and cycles[-1].is_plain) if in_step else not doing:
                break
        steps, times = sum(c.steps for c in cycles), [c.seconds / c.steps for c in cycles]
        if backend.asynchronous or workers:  # then only the steps together have a length
            times = [(sum(c.seconds for c in cycles) + time.perf_counter() - began) / steps]
        data_wait = sum(c.data for c in cycles) / steps if workers else None
        unsteady = f"they were still {' and '.join(doing)}" if doing else ""
        return _Undisturbed(estimate(times), data_wait, unsteady)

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
        stop_program(self._folder)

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
