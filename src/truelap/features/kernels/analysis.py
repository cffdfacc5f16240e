"""From the launches of one call to each kernel's limit, and to the verdict that those support."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from truelap.features.kernels import counter_rules, rules
from truelap.features.kernels.advice import remedy
from truelap.features.kernels.rules import Diagnosis, LaunchFigures, OperatorRates, rate_evidence
from truelap.results.verdicts import BOUND_BY_LIMIT, Bound
from truelap.trace.cells import Cell, Spent
from truelap.trace.counters import Counters
from truelap.trace.kernel_table import Kernel, demangle, kernel_table, with_launches
from truelap.trace.limits import WASTED_WORK
from truelap.trace.model import Activity, Trace
from truelap.trace.occupancy import Multiprocessors, local_bytes, residency

_MOST_OVERLAP = 0.25  # share of a kernel's time beside others, whose work its figures leave out
_MOST_KEPT = 3  # kernels of an operator
_LEAST_LEFT = 1e-3  # share of the call; if less may be left of it, no bound on the gain is known


class JudgedLaunch(NamedTuple):
    figures: LaunchFigures
    counters: Counters | None
    diagnosis: Diagnosis | None


def judged_launches(
    call: Trace,
    rates: Mapping[Activity, OperatorRates],
    counters: Mapping[Activity, Counters],
    gpu: Multiprocessors,
) -> dict[Activity, JudgedLaunch]:
    """All of the call's work is on one GPU."""
    judged = {}
    for launch, is_alone in _with_company(call):
        if launch.kind == "kernel" and launch.blocks and not launch.is_collective:
            figures = LaunchFigures(
                name=demangle(launch.name),
                seconds=launch.seconds,
                blocks=launch.blocks,
                threads=launch.threads,
                registers=launch.registers,
                local_bytes=local_bytes(launch, call.local_for_any_kernel, gpu),
                resident=residency(launch, gpu),
                rates=rates.get(launch, OperatorRates()),
            )
            own = counters.get(launch)
            found = (
                counter_rules.diagnose(figures, own, gpu) if own else rules.diagnose(figures, gpu)
            )
            judged[launch] = JudgedLaunch(figures, own, found if is_alone else None)
    return judged


def with_limits(
    kernels: Sequence[Kernel], judged: Mapping[Activity, JudgedLaunch], busy: float
) -> tuple[Kernel, ...]:
    """`judged` has the kernels' launches in a typical call, whose GPU work took `busy` seconds."""
    by_kernel = defaultdict[tuple[str, int], list[JudgedLaunch]](list)
    for launch, found in judged.items():
        by_kernel[found.figures.name, launch.stream].append(found)
    return tuple(_summed_up(each, by_kernel[each.full_name, each.stream], busy) for each in kernels)


def limits_by_operator(
    work: Trace,
    steps: Sequence[Mapping[Cell, Spent]],
    judged: Mapping[Activity, JudgedLaunch],
    gpus: Mapping[str, Mapping[str, Any]],
) -> dict[str, tuple[Kernel, ...]]:
    """Each operator's longest kernels. `work` is that of all the steps, and so is a gain."""
    launched = defaultdict[str, list[list[Activity]]](lambda: [[] for _ in steps])
    for number, step in enumerate(steps):
        for cell, tally in step.items():
            launched[cell.operator][number] += [each for each in tally.work if each in judged]
    busy, found = work.busy(work.activities[0].device), {}
    for operator, by_step in launched.items():
        if own := {launch: judged[launch] for step in by_step for launch in step}:
            table = kernel_table([Trace(tuple(step), 0, 0) for step in by_step])[:_MOST_KEPT]
            kernels = with_launches(table, replace(work, activities=tuple(own)), gpus)
            found[operator] = with_limits(kernels, own, busy)
    return found


def _with_company(call: Trace) -> Iterator[tuple[Activity, bool]]:
    """Each launch, and whether it had the GPU's multiprocessors mostly to itself."""
    ordered = sorted((a for a in call.activities if a.kind != "transfer"), key=attrgetter("start"))
    busy_until = 0.0
    for launch, following in zip(ordered, [*ordered[1:], None], strict=False):
        alone_until = min(launch.end, following.start) if following else launch.end
        alone = alone_until - max(launch.start, busy_until)
        yield launch, alone >= (1 - _MOST_OVERLAP) * launch.seconds
        busy_until = max(busy_until, launch.end)


def _summed_up(kernel: Kernel, launches: Sequence[JudgedLaunch], busy: float) -> Kernel:
    """A kernel has the limit that holds for most of its time, as its longest launch shows it."""
    if not launches:
        return kernel
    by_limit = defaultdict[str, list[JudgedLaunch]](list)
    for launch in launches:
        if launch.diagnosis:
            by_limit[launch.diagnosis.limit].append(launch)
    leading = max(by_limit.values(), key=_seconds, default=[])
    is_clear = _seconds(leading) > _seconds(launches) / 2
    longest = max(leading if is_clear else launches, key=lambda each: each.figures.seconds)
    figures, counters, diagnosis = longest
    utilization = (
        {str(unit): share for unit, share in counters.utilization.items()} if counters else {}
    )
    kernel = replace(kernel, operator=figures.rates.operator, utilization=utilization)
    if not (is_clear and diagnosis):
        return replace(kernel, evidence=rate_evidence(figures.rates))
    saved = sum(map(_most_saved, leading))
    is_bounded = busy - saved > _LEAST_LEFT * busy
    return replace(
        kernel,
        limit=diagnosis.limit,
        evidence=diagnosis.evidence,
        remedy=remedy(diagnosis, figures.name),
        is_done=diagnosis.is_done,
        gain=busy / (busy - saved) if is_bounded else None,
    )


def _most_saved(launch: JudgedLaunch) -> float:
    least_share = launch.diagnosis and launch.diagnosis.least_share
    return launch.figures.seconds * max(0.0, 1 - (least_share or 0))


def _seconds(launches: Sequence[JudgedLaunch]) -> float:
    return sum(launch.figures.seconds for launch in launches)


def bound_of(kernels: Sequence[Kernel]) -> Bound | None:
    """The verdict of the kernels that take most of the time, if they agree on one."""
    seconds = Counter[Bound | None]()
    for kernel in kernels:
        # Measured rates include the waste, so they must not decide.
        wastes = kernel.utilization and kernel.limit in WASTED_WORK
        seconds.update({Bound.DEVICE if wastes else BOUND_BY_LIMIT.get(kernel.limit): kernel.time})
    return next((bound for bound in seconds if seconds[bound] > seconds.total() / 2), None)
