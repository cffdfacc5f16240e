"""From the launches of one call to each kernel's limit, and to the verdict that those support."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from truelap.features.kernels.advice import remedy
from truelap.features.kernels.rules import (
    Diagnosis,
    LaunchFigures,
    OperatorRates,
    diagnose,
    rate_evidence,
)
from truelap.results.verdicts import BOUND_BY_LIMIT, Bound
from truelap.trace.kernel_table import Kernel, demangle
from truelap.trace.model import Activity, Trace
from truelap.trace.occupancy import Multiprocessors, local_bytes, residency

_MOST_OVERLAP = 0.25  # share of a kernel's time beside others, whose work its figures leave out
_LEAST_LEFT = 1e-3  # share of the call; if less may be left of it, no bound on the gain is known

_Judged = tuple[LaunchFigures, Diagnosis | None]


def with_limits(
    kernels: Sequence[Kernel],
    call: Trace,
    rates: Mapping[Activity, OperatorRates],
    gpu: Multiprocessors,
) -> tuple[Kernel, ...]:
    """`call` is a typical one of those that `kernels` sums up, all on one GPU."""
    judged = defaultdict[tuple[str, int], list[_Judged]](list)
    for launch, is_alone in _with_company(call):
        if launch.kind == "kernel" and launch.blocks and not launch.is_collective:
            figures = LaunchFigures(
                name=demangle(launch.name),
                seconds=launch.end - launch.start,
                blocks=launch.blocks,
                threads=launch.threads,
                registers=launch.registers,
                local_bytes=local_bytes(launch, call.local_for_any_kernel, gpu),
                resident=residency(launch, gpu),
                rates=rates.get(launch, OperatorRates()),
            )
            diagnosis = diagnose(figures, gpu) if is_alone else None
            judged[figures.name, launch.stream].append((figures, diagnosis))
    busy = call.busy(kernels[0].device)
    return tuple(_summed_up(each, judged[each.full_name, each.stream], busy) for each in kernels)


def _with_company(call: Trace) -> Iterator[tuple[Activity, bool]]:
    """Each launch, and whether it had the GPU's multiprocessors mostly to itself."""
    ordered = sorted((a for a in call.activities if a.kind != "transfer"), key=attrgetter("start"))
    busy_until = 0.0
    for launch, following in zip(ordered, [*ordered[1:], None], strict=False):
        alone_until = min(launch.end, following.start) if following else launch.end
        alone = alone_until - max(launch.start, busy_until)
        yield launch, alone >= (1 - _MOST_OVERLAP) * (launch.end - launch.start)
        busy_until = max(busy_until, launch.end)


def _summed_up(kernel: Kernel, launches: Sequence[_Judged], busy: float) -> Kernel:
    """A kernel has the limit that holds for most of its time, as its longest launch shows it."""
    if not launches:
        return kernel
    by_limit = defaultdict[str, list[tuple[LaunchFigures, Diagnosis]]](list)
    for launch, found in launches:
        if found:
            by_limit[found.limit].append((launch, found))
    leading = max(by_limit.values(), key=_seconds, default=[])
    if _seconds(leading) <= _seconds(launches) / 2:
        rates = max(launches, key=lambda pair: pair[0].seconds)[0].rates
        return replace(kernel, operator=rates.operator, evidence=rate_evidence(rates))
    longest, diagnosis = max(leading, key=lambda pair: pair[0].seconds)
    saved = sum(each.seconds * max(0.0, 1 - (found.least_share or 0)) for each, found in leading)
    is_bounded = busy - saved > _LEAST_LEFT * busy
    return replace(
        kernel,
        operator=longest.rates.operator,
        limit=diagnosis.limit,
        evidence=diagnosis.evidence,
        remedy=remedy(diagnosis, longest.name),
        is_done=diagnosis.is_done,
        gain=busy / (busy - saved) if is_bounded else None,
    )


def _seconds(launches: Sequence[_Judged]) -> float:
    return sum(launch.seconds for launch, _ in launches)


def bound_of(kernels: Sequence[Kernel]) -> Bound | None:
    """The verdict of the kernels that take most of the time, if they agree on one."""
    seconds = Counter[Bound | None]()
    for kernel in kernels:
        seconds.update({BOUND_BY_LIMIT.get(kernel.limit): kernel.time})
    return next((bound for bound in seconds if seconds[bound] > seconds.total() / 2), None)
