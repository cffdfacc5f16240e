"""The report of `doctor`."""

from collections.abc import Iterator

from truelap.core.units import amount, duration, plural
from truelap.features.doctor.result import Check, Checkup
from truelap.render.layout import label, printable, wrap


def title(checkup: Checkup) -> tuple[str, str]:
    return "This machine", ""


def lines(checkup: Checkup) -> Iterator[str]:
    for name, fact in checkup.facts.items():
        yield from wrap(label(name), fact)
    for device, ceilings in checkup.ceilings.items():
        yield f"Ceilings of {printable(device)}, as measured"
        for dtype, rate in ceilings.flops.items():
            yield label(dtype) + amount(rate, "FLOP/s")
        yield label("GPU memory") + amount(ceilings.memory, "B/s")
        yield label("L2 cache") + amount(ceilings.l2, "B/s")
    if checkup.all_reduce:
        yield f"{'All-reduce, float32':<20}{'latency':>12}{'algorithm':>14}{'bus':>14}"
    for row in checkup.all_reduce:
        rates = (amount(rate, "B/s") for rate in (row.algorithm_bandwidth, row.bus_bandwidth))
        size = amount(row.nbytes, "B")
        yield f"  {size:<18}{duration(row.time):>12}" + "".join(f"{rate:>14}" for rate in rates)
    yield f"{'Self-check':<40}{'known':>10}{'read':>10}"
    for check in checkup.checks:
        yield from _check(check)


def conclusion(checkup: Checkup) -> str:
    if failed := sum(check.failed for check in checkup.checks):
        return f"Failed: {plural(failed, 'known duration')} read wrong; is the machine busy?"
    if skipped := sum(check.measured is None for check in checkup.checks):
        return f"Incomplete: {plural(skipped, 'check')} could not be measured; the rest read right."
    return f"Healthy: all {len(checkup.checks)} known durations read right."


def _check(check: Check) -> list[str]:
    name = f"  {printable(check.name):<38}"
    if check.measured is None:
        return wrap(name, f"not measured: {check.method}", indent=4)
    outcome = "WRONG" if check.failed else "ok"
    return [f"{name}{duration(check.expected):>10}{duration(check.measured):>10}  {outcome}"]
