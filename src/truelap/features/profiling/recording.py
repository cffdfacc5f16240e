"""The two passes of a profile: one that times each place, and one that counts what it does.

Each is a context around some steps, so that a callable and a running script can share them.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from truelap.backends import arrays, pytorch
from truelap.backends.backend import Backend
from truelap.backends.pytorch import dispatch
from truelap.backends.pytorch.flops import flops_of
from truelap.backends.pytorch.landmarks import is_weight
from truelap.backends.pytorch.operator_ranges import recording_operators
from truelap.backends.pytorch.operators import WorkTally, arithmetic_dtype
from truelap.core.errors import Unavailable
from truelap.features.profiling.model_names import ModelNames
from truelap.features.profiling.peak import MemoryWatch, storage_of
from truelap.features.profiling.scopes import Scope, ScopeTracer
from truelap.features.timing.demand import tracing_if_possible
from truelap.trace.model import Activity, OperatorCall, Shapes, Trace

_MOST_RECORDS = 100_000  # of operators and changes of scope; then no further step is profiled


@dataclass
class TimedSteps:
    tracer: ScopeTracer
    operators: list[OperatorCall] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)  # one, if the GPU's work could be recorded
    spans: list[tuple[float, float]] = field(default_factory=list)  # of each step, on the host
    missing: dict[str, Unavailable] = field(default_factory=dict)  # "operators" or "device"
    memory: MemoryWatch | None = None

    recording: ExitStack = field(default_factory=ExitStack)
    _began: float = 0.0

    def begin_step(self) -> None:
        # PyTorch's own records are ten times as large, so they are parsed after each step.
        try:
            self.recording.enter_context(recording_operators(self.operators))
        except Unavailable as error:
            self.missing["operators"] = error
        self._began = time.perf_counter()
        self.tracer.resume()

    @property
    def has_room(self) -> bool:
        """Whether the records are still few, so that another step costs little time and memory."""
        return len(self.operators) + len(self.tracer.turns) < _MOST_RECORDS

    def end_step(self) -> None:
        self.tracer.pause()
        self.spans.append((self._began, time.perf_counter()))
        self.recording.close()

    def work_by_step(self) -> list[list[Activity]]:
        began = {call.launch: call.start for trace in self.traces for call in trace.api_calls}
        work = [activity for trace in self.traces for activity in trace.activities]
        # Without a record of its launch, work can only be placed by when it ran.
        return [
            [each for each in work if start <= began.get(each.launch, each.start) < end]
            for start, end in self.spans
        ]


@contextmanager
def timing_steps(
    backend: Backend, names: ModelNames, memory: MemoryWatch | None, live: bool = False
) -> Iterator[TimedSteps]:
    """Record the steps in the block. Call `begin_step` and `end_step` around each."""
    timed = TimedSteps(ScopeTracer(names), memory=memory)
    with ExitStack() as stack:
        backend.wait()
        stack.callback(backend.detach)
        try:
            if backend.asynchronous:
                stack.enter_context(backend.record_launches(timed.traces))
        except Unavailable as error:
            timed.missing["device"] = error
        if memory:
            stack.enter_context(memory.following(timed.tracer))
        stack.push(timed.recording)  # for a step that raises
        timed.tracer.start(live)
        stack.callback(timed.tracer.stop)
        yield timed


class Counted(NamedTuple):
    """An operator that does matrix arithmetic."""

    scope: Scope
    laps: tuple[str, ...]
    operator: str
    shapes: Shapes
    dtype: str
    flops: int


@dataclass
class CountedSteps:
    tracer: ScopeTracer
    arithmetic: list[Counted] = field(default_factory=list)
    dtypes: dict[tuple[str, Shapes], str] = field(default_factory=dict)  # by operator and shapes
    uncounted: set[str] = field(default_factory=set)  # operators whose FLOPs have no formula
    saved: Counter[Scope] = field(default_factory=Counter)  # bytes kept for backward
    memory: MemoryWatch | None = None
    steps: int = 1
    # For the kernels' limits: each operator's FLOPs and bytes, and what the steps launched.
    work: WorkTally | None = None
    traces: list[Trace] = field(default_factory=list)


@contextmanager
def counting_steps(
    timed: TimedSteps,
    names: ModelNames,
    memory: MemoryWatch | None,
    to_explain: Backend | None,
    live: bool = False,
) -> Iterator[CountedSteps]:
    """Count FLOPs and saved tensors. Compiled code runs uncompiled, so that its modules show.

    With a backend `to_explain`, also record what the limits of its kernels follow from.
    """
    counted = CountedSteps(tracer := ScopeTracer(names), memory=memory)
    kept: set[int] = set()  # the addresses of the storages that are saved

    def count(operation: dispatch.Operation) -> None:
        if counted.work:
            counted.work.add(operation)
        tensors = list(filter(pytorch.is_tensor, operation.arguments.values()))
        name = f"{operation.namespace}::{operation.name}"
        shapes = tuple(tuple(t.shape) for t in tensors if not t.is_nested and t.ndim)
        if tensors:
            counted.dtypes[name, shapes] = arrays.dtype_of(tensors[0])
            if (flops := flops_of(operation)) is None:
                counted.uncounted |= {name} if "c10d" not in name else set()
            elif flops:
                dtype = counted.dtypes[name, shapes] = arithmetic_dtype(operation.name, tensors[0])
                counted.arithmetic.append(
                    Counted(tracer.scope, tracer.laps, name, shapes, dtype, flops)
                )
        if memory:
            memory.note_results(operation.result)

    def pack(tensor: Any) -> Any:
        address, size = storage_of(tensor)
        if address not in kept and not (is_weight(tensor) or tracer.scope.backward):
            kept.add(address)
            counted.saved[tracer.scope] += size
        return tensor.detach()

    with ExitStack() as stack:
        if to_explain:
            counted.work = WorkTally(on_gpu=True)
            stack.enter_context(tracing_if_possible(to_explain, counted.traces))
        stack.enter_context(dispatch.uncompiled())
        if memory:
            stack.enter_context(memory.following(tracer))
        tracer.after_backward.append(kept.clear)
        if not timed.tracer.uses_transforms:
            stack.enter_context(dispatch.watching_saved_tensors(pack))
        stack.enter_context(dispatch.watching_operators(count))
        tracer.start(live)
        stack.callback(tracer.stop)
        tracer.resume()
        yield counted
