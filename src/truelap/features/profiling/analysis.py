"""From the passes to a profile."""

import linecache
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from truelap.backends.backend import Backend
from truelap.core.errors import Unavailable
from truelap.core.estimate import Estimate
from truelap.core.log import tolerating
from truelap.features.profiling import evenness, ledger, operator_limits, tables
from truelap.features.profiling.compiled import as_compiled
from truelap.features.profiling.ledger import Origins
from truelap.features.profiling.model_names import ModelNames
from truelap.features.profiling.recording import CountedSteps, TimedSteps
from truelap.features.profiling.result import Profile
from truelap.features.profiling.rows import Books, part_of
from truelap.features.profiling.verdict import BUSY, bound_of_step
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.results.verdicts import Bound
from truelap.system import environment
from truelap.trace import timeline
from truelap.trace.cells import DATA, PYTHON, Cell, Spent
from truelap.trace.tensor_cores import slow_float32_share
from truelap.trace.timeline import Span


def conclude(
    name: str,
    step: Estimate,
    passes: tuple[TimedSteps, CountedSteps | str],
    names: ModelNames,
    backend: Backend,
    data_wait: float | None = None,
    to_explain: operator_limits.LastSteps | None = None,
) -> Profile:
    """In place of the counting pass, `passes` may have the reason why there was none.

    `data_wait` is an undisturbed step's wait for a DataLoader, which a slower step would hide.
    """
    timed, counted = passes
    if to_explain:
        backend.detach()  # CUPTI would slow the kernels that measure the ceilings
    methods = {part: str(error) for part, error in timed.missing.items()}
    origins, count_origins = Origins(names, timed.tracer), None
    if isinstance(counted, str):
        methods["flops"], heavy = counted, []
    else:
        heavy = ledger.counted_cells(counted, count_origins := Origins(names, counted.tracer))
    counted_steps = 1 if isinstance(counted, str) else counted.steps
    steps = list(ledger.steps_of(timed, origins, heavy[: len(heavy) // counted_steps]))
    tallies = ledger.typical_step(by_step := [own for _, _, own in steps])
    on_device = any(tally.device for tally in tallies.values())
    heavy = as_compiled(heavy, tallies)
    weights = evenness.weights(heavy, counted_steps, tallies)
    if is_uneven := weights is None or evenness.skip_some_modules(by_step):
        methods["steps"] = "they do different work, and the rows are means of the profiled ones"
    _fit_host_times(tallies, math.inf if is_uneven else step.median, data_wait, timed)
    books, dtypes = Books(tallies, on_device, None, None, None), {}
    if weights is None:
        methods["flops"] = "the step that was counted had other shapes"
    elif not isinstance(counted, str) and count_origins:
        weighted = list(zip(heavy, weights, strict=True))
        books = _with_counts(books, counted, weighted, count_origins, backend)
        books = replace(books, saved=None) if timed.tracer.uses_transforms else books
        pairs = zip(heavy, counted.arithmetic, strict=True)
        dtypes = counted.dtypes | {cell[1:]: each.dtype for cell, each in pairs}
        if counted.uncounted:
            methods["flops"] = f"they leave out {', '.join(sorted(counted.uncounted)[:4])}"
    machine = environment.describe(backend.gpus())
    gpus = sorted({activity.device for _, work, _ in steps for activity in work})
    watch = timed.memory or (None if isinstance(counted, str) else counted.memory)
    if not (watch and watch.split):
        methods["memory"] = "PyTorch's allocator could not be watched" if watch else str(counted)
    limits = {}
    if to_explain and (why_not := to_explain.why_no_limits):
        methods["limits"] = why_not
    elif to_explain:
        limits = operator_limits.by_operator(to_explain, by_step, counted, backend)
        methods["counters"] = to_explain.replayed.note
    common = tables.common_tables(books, dtypes)
    files = origins.files | (count_origins.files if count_origins else {})
    profile = Profile(
        name=name,
        step=step,
        steps=len(steps),
        verdict=Bound.UNKNOWN if "device" in timed.missing else Bound.CPU,
        hardware=environment.hardware(machine, gpus),
        modules=tables.module_rows(books, names.classes(), _module_calls(origins, timed)),
        lines=tables.line_rows(books, lambda line: linecache.getline(*files[line]).strip()),
        limits=limits,
        memory=watch.split if watch else {},
        methods=methods,
        timeline=timeline.of_profiled_step(
            list(tables.module_spans(steps[-1][0])),
            Span("the step", *timed.spans[-1]),
            steps[-1][1],
        ),
        environment=machine,
        findings=tuple(_findings(tallies, timed, max(common["total"], step.median), machine)),
        **common,
    )
    return replace(profile, verdict=bound_of_step(profile))


def _fit_host_times(
    tallies: dict[Cell, Spent], step: float, data_wait: float | None, timed: TimedSteps
) -> None:
    """Make the host's times those of an undisturbed `step`, which is infinite if there is none."""
    device, waits = (sum(getattr(t, name) for t in tallies.values()) for name in ("device", "wait"))
    # A host that seldom waits for a GPU which is often idle works for the whole step.
    sets_pace = device < BUSY * step and waits < (1 - BUSY) / 2 * step < math.inf
    loading = {cell: tally for cell, tally in tallies.items() if part_of(cell) == [DATA]}
    if data_wait is None or not loading:
        loading, data_wait = {}, 0.0
    rest = {cell: tally for cell, tally in tallies.items() if cell not in loading}
    ledger.remove_overhead(rest, step - data_wait, sets_pace and "device" not in timed.missing)
    recorded = sum(tally.host for tally in loading.values())
    for tally in loading.values():
        tally.host *= data_wait / (recorded or 1)


def _with_counts(
    books: Books,
    counted: CountedSteps,
    heavy: Sequence[tuple[Cell, float]],
    origins: Origins,
    backend: Backend,
) -> Books:
    peaks: Mapping[str, float] = {}
    if books.on_device and heavy:
        with tolerating("measuring the GPU's ceilings", Unavailable):
            peaks = backend.ceilings(next(iter(backend.gpus()))).flops
    flops, least, saved = (defaultdict[Cell, float](float) for _ in range(3))
    for (cell, weight), each in zip(heavy, counted.arithmetic, strict=True):
        flops[cell] += weight * each.flops
        least[cell] += weight * each.flops / peaks.get(each.dtype, float("inf"))
    for scope, size in counted.saved.items():
        saved[Cell(origins.of(scope, ()), PYTHON)] += size / counted.steps
    # A compiled graph keeps other tensors than the uncompiled code that was counted.
    is_compiled = any(cell.origin.compiled for cell in books.tallies)
    return replace(books, flops=flops, least_times=least, saved=None if is_compiled else saved)


def _module_calls(origins: Origins, timed: TimedSteps) -> dict[str | None, float]:
    kept = (v for v in timed.tracer.visits if any(a <= v.time < b for a, b in timed.spans))
    visits = (visit for visit in kept if not visit.is_recomputed)
    # A wrapper and the model inside it have one name.
    calls = Counter(
        origins.module(v) for v in visits if origins.module(v) != origins.module(v.caller)
    )
    return {name: count / len(timed.spans) for name, count in calls.items()}


def _findings(
    tallies: Mapping[Cell, Spent], timed: TimedSteps, step: float, machine: Mapping[str, Any]
) -> Iterator[Finding]:
    kernels = (pair for tally in tallies.values() for pair in tally.kernels.items())
    if share := slow_float32_share(kernels, step, machine["gpus"]):
        yield findings.slow_precision(share=share)
    if why := timed.missing.get("device"):
        yield findings.tracing_unavailable(reason=str(why), remedy=why.remedy, used_events=False)
