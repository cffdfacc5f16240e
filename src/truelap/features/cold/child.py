"""The new process. It runs the statement, and leaves a record or a traceback in a folder."""

import faulthandler
import itertools
import json
import mmap
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

from truelap.backends import cupy, devices, pytorch
from truelap.backends.backend import Unavailable
from truelap.backends.pytorch import modes
from truelap.core.checks import reject_unstarted
from truelap.features.cold import stack_sampler
from truelap.features.cold.cause_hooks import note_spans
from truelap.features.cold.messages import Record, Request, Stack, Stretch
from truelap.introspect.lazy import is_lazy, waits_for
from truelap.introspect.objects import arrays_in, bytes_of
from truelap.introspect.statement import Program, modules_named, users_traceback
from truelap.measure.workload import Job, Setup, time_calls, turns
from truelap.system import environment

# Only a GPU's first call is sampled densely. Samples would swamp a short later call, and hold up
# CPU code that uses every core.
_DENSE, _SPARSE = 200e-6, 2e-3
_STEADY_CALLS, _STEADY_LIMIT = 20, 1.0


def main(python_started: float, folder: str) -> None:
    place = Path(folder)
    request = Request(**json.loads((place / "request.json").read_bytes()))
    # The report stays open for the fault handler, which cannot open files.
    with open(place / "error.txt", "w", encoding="utf-8", errors="backslashreplace") as report:
        faulthandler.enable(report, all_threads=False)
        left = python_started + request.timeout - time.monotonic()
        faulthandler.dump_traceback_later(max(left, 1e-3), file=report)
        parent = os.getpid()
        try:
            record = _run(request, python_started, place / "stage.txt")
        except BaseException as error:
            if os.getpid() != parent:  # the code forked, and this is its own child's exit
                raise
            report.write(users_traceback(error) or f"{type(error).__name__}: {error}\n")
            report.flush()
            os._exit(1)
        (place / "record.json").write_text(json.dumps(asdict(record)))
        os._exit(0)  # without waiting for threads that the code left running


class _Caller:
    """Runs code as `y = f()` in a loop does: a result lives until the next one exists."""

    def __init__(self, stacks: stack_sampler.Sampler | None) -> None:
        self._stacks = stacks
        self.result: object = None

    def time(self, code: Callable[[], object], period: float = _SPARSE) -> Stretch:
        backend, memory = devices.in_use(), _memory()
        backend.wait()
        if self._stacks:
            self._stacks.begin_stage(period)
        began = time.monotonic()
        result = code()
        backend.wait()
        ended = time.monotonic()
        reject_unstarted(result)
        started = devices.in_use()
        if is_lazy(result) or started.gpus().keys() != backend.gpus().keys():
            for wait in waits_for(result):
                wait()
            started.wait()
            ended = time.monotonic()
        growth = (after - before for before, after in zip(memory, _memory(), strict=True))
        on_gpu, on_host = growth
        self.result = result
        return Stretch(began, ended, max(0, on_gpu if started.asynchronous else on_host))

    def steady(self, code: Callable[[], object], prepare: Setup | None) -> tuple[float, ...]:
        """As `bench` times them: the bookkeeping in `time` cools the host's caches."""
        job = Job(code, setup=prepare, backend=devices.in_use(), lazy=is_lazy(self.result))
        return tuple(time_calls(job)[1] for _ in turns(job.backend, _STEADY_CALLS, _STEADY_LIMIT))


def _run(request: Request, python_started: float, stage: Path) -> Record:
    program = Program(request.setup, request.before_each)
    statement = program.add(request.statement)
    stacks, unsampled = None, None
    try:
        stacks = stack_sampler.Sampler()
    except Unavailable as error:
        unsampled = str(error)
    preloaded = modules_named(request.statement) & sys.modules.keys() - modules_named(request.setup)
    spans, caller = note_spans(), _Caller(stacks)
    numbers, notes = itertools.count(1), os.open(stage, os.O_WRONLY | os.O_CREAT)
    os.write(notes, b"the setup\n")

    def prepare() -> None:
        if program.before_each:
            program.before_each()
        for wait in waits_for(SimpleNamespace(**program.inputs())):
            wait()

    def call(period: float = _SPARSE) -> Stretch:
        os.write(notes, f"call {next(numbers)}\n".encode())
        prepare()
        return caller.time(statement, period)

    setup = caller.time(program.run_setup)
    calls = [call(_DENSE if devices.in_use().asynchronous else _SPARSE)]
    result_bytes = bytes_of(arrays_in(caller.result))
    calls += [call() for _ in range(request.calls - 1)]
    warm_call = call()
    samples = stacks.stop() if stacks else []
    os.write(notes, b"a later call\n")
    steady = caller.steady(statement, prepare if program.before_each else None)
    fault_cost = stack_sampler.page_fault_cost() if stacks else 0.0
    return Record(
        python_started=python_started,
        setup=setup,
        calls=tuple(calls),
        warm_call=warm_call,
        steady=steady,
        spans=tuple(spans),
        stacks=tuple(
            Stack(began, ended, faults * fault_cost, tuple(map(stack_sampler.name_at, addresses)))
            for began, ended, faults, addresses in samples
        ),
        unsampled=unsampled,
        tunes_convolutions=modes.tunes_convolutions(),
        result_bytes=result_bytes,
        environment=environment.describe(devices.in_use().gpus()),
        preloaded=tuple(sorted(preloaded)),
    )


def _memory() -> tuple[int, int]:
    """Bytes in the GPU allocators' pools, and resident on the host."""
    pages = 0
    with suppress(OSError):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pytorch.pool_bytes() + cupy.pool_bytes(), pages * mmap.PAGESIZE
