"""The view of `truelap doctor`."""

from collections.abc import Iterator
from dataclasses import asdict

from truelap.core.units import amount, duration, plural
from truelap.features.doctor.result import AllReduce, Check, Checkup
from truelap.render.blocks import Block, Facts, Report, Row, Table, bar
from truelap.render.plots import Axis, Colour
from truelap.render.spreadsheet import Record
from truelap.results.base import View, nothing


def report(checkup: Checkup) -> Report:
    return Report("This machine", "", conclusion(checkup), _blocks(checkup))


def _blocks(checkup: Checkup) -> Iterator[Block]:
    yield Facts(list(checkup.facts.items()))
    for device, ceilings in checkup.ceilings.items():
        bandwidths = {"GPU memory": ceilings.memory, "L2 cache": ceilings.l2}
        groups = ("Arithmetic", "FLOP/s", ceilings.flops), ("Bandwidth", "B/s", bandwidths)
        for name, unit, rates in groups:
            rows = [bar(key, rate, Colour.GREEN, amount(rate, unit)) for key, rate in rates.items()]
            yield Table(f"{name} of {device}, as measured", rows, axis=Axis(unit=unit))
    header = ["latency", "algorithm", "bus"]
    rows = list(map(_all_reduce, checkup.all_reduce))
    yield Table("All-reduce, float32", rows, header, Axis(unit="B/s"), "Bars show bus bandwidth.")
    rows = list(map(_check, checkup.checks))
    caption = "The dot is the measured time over the known time, and the line is the tolerance."
    axis = Axis(unit="x", from_zero=False)
    yield Table("Self-check", rows, ["known", "measured"], axis, caption, rules=[1])


def _all_reduce(row: AllReduce) -> Row:
    rates = (amount(rate, "B/s") for rate in (row.algorithm_bandwidth, row.bus_bandwidth))
    return bar(amount(row.nbytes, "B"), row.bus_bandwidth, Colour.BLUE, duration(row.time), *rates)


def _check(check: Check) -> Row:
    if check.measured is None:
        return Row(check.name, note=f"not measured: {check.method}")
    cells = duration(check.expected), duration(check.measured), "WRONG" if check.failed else "ok"
    if not check.expected:
        return Row(check.name, cells)
    allowed = check.tolerance / check.expected
    dot = check.measured / check.expected, Colour.RED if check.failed else Colour.GREEN
    return Row(check.name, cells, interval=(1 - allowed, 1 + allowed), dot=dot)


def conclusion(checkup: Checkup) -> str:
    if failed := sum(check.failed for check in checkup.checks):
        return (
            f"Failed: truelap mismeasured {plural(failed, 'known duration')}; is the machine busy?"
        )
    if skipped := sum(check.measured is None for check in checkup.checks):
        return f"Incomplete: {plural(skipped, 'check')} could not be measured; the rest passed."
    return f"Healthy: truelap measured all {len(checkup.checks)} known durations correctly."


def records(checkup: Checkup) -> Iterator[Record]:
    for check in checkup.checks:
        outcome = "" if check.measured is None else "wrong" if check.failed else "ok"
        measurement = {"name": check.name, "median_s": check.measured, "method": check.method}
        yield measurement | {"verdict": outcome}
    for row in map(asdict, checkup.all_reduce):
        yield {"name": "all-reduce", "clock": "pipelined", "median_s": row.pop("time"), **row}


VIEW = View(report, records, benchmarks=nothing)
