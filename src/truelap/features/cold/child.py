"""The new process of a cold start, which runs the statement and records its first calls."""

import faulthandler
import itertools
import mmap
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from truelap.backends import cupy, devices, pytorch
from truelap.backends.pytorch import modes
from truelap.core.checks import reject_unstarted
from truelap.core.errors import Unavailable
from truelap.core.log import log
from truelap.features.cold import stack_sampler
from truelap.features.cold.cause_hooks import note_spans
from truelap.features.cold.messages import ColdRecord, Request, Stack, TimedPart
from truelap.introspect.lazy import is_lazy, waits_for
from truelap.introspect.objects import arrays_in, bytes_of
from truelap.introspect.statement import Program, modules_named
from truelap.measure.workload import Setup, Workload, time_calls, turns
from truelap.system import children, environment

_DENSE_PERIOD = 200e-6  # seconds between stack samples in a GPU's first call, to see short causes
_SPARSE_PERIOD = 2e-3  # elsewhere, as samples swamp short calls and delay code that uses all cores
_STEADY_CALLS = 20  # for the steady time: plenty for a median
_STEADY_LIMIT = 1.0  # seconds for those calls, so that slow code does not make them all
STACK_FILE, STAGE_FILE = "stack.txt", "stage.txt"


class _Caller:
    """Runs code as `y = f()` in a loop does: a result lives until the next one exists."""

    def __init__(self, stacks: stack_sampler.StackSampler | None) -> None:
        self._stacks = stacks
        self.result: object = None

    def time(self, code: Callable[[], object], period: float = _SPARSE_PERIOD) -> TimedPart:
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
        on_gpu, on_host = (after - before for before, after in zip(memory, _memory(), strict=True))
        self.result = result
        return TimedPart(began, ended, max(0, on_gpu if started.asynchronous else on_host))

    def steady(self, code: Callable[[], object], prepare: Setup | None) -> tuple[float, ...]:
        """Time later calls as `bench` does, as the bookkeeping in `time` cools the CPU's caches."""
        backend = devices.in_use()
        workload = Workload(code, setup=prepare, backend=backend, lazy=is_lazy(self.result))
        return tuple(time_calls(workload)[1] for _ in turns(backend, _STEADY_CALLS, _STEADY_LIMIT))


def main(request: Request, folder: Path) -> ColdRecord:
    """Run the request. If the code crashes or hangs, its stack is left in `folder`."""
    stack_file = os.open(folder / STACK_FILE, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack_file, all_threads=False)
    left = children.started_at + request.timeout - time.monotonic()
    faulthandler.dump_traceback_later(max(left, 1e-3), file=stack_file)

    program = Program(request.setup, request.before_each)
    statement = program.add(request.statement)
    stacks, unsampled = None, None
    try:
        stacks = stack_sampler.StackSampler()
    except Unavailable as error:
        log("the native stack cannot be sampled", error)
        unsampled = str(error)
    preloaded = modules_named(request.statement) & sys.modules.keys() - modules_named(request.setup)
    spans, caller = note_spans(), _Caller(stacks)
    numbers = itertools.count(1)
    stage_file = os.open(folder / STAGE_FILE, os.O_WRONLY | os.O_CREAT)
    os.write(stage_file, b"the setup\n")

    def prepare() -> None:
        if program.before_each:
            program.before_each()
        for wait in waits_for(SimpleNamespace(**program.inputs())):
            wait()

    def call(period: float = _SPARSE_PERIOD) -> TimedPart:
        os.write(stage_file, f"call {next(numbers)}\n".encode())
        prepare()
        return caller.time(statement, period)

    setup = caller.time(program.run_setup)
    calls = [call(_DENSE_PERIOD if devices.in_use().asynchronous else _SPARSE_PERIOD)]
    result_bytes = bytes_of(arrays_in(caller.result))
    calls += [call() for _ in range(request.calls - 1)]
    warm_call = call()
    samples = stacks.stop() if stacks else []
    os.write(stage_file, b"a later call\n")
    steady = caller.steady(statement, prepare if program.before_each else None)
    fault_cost = stack_sampler.page_fault_cost() if stacks else 0.0
    return ColdRecord(
        python_started=children.started_at,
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
