"""The figures of `cold_start` and `truelap doctor`."""

from collections.abc import Iterator

from truelap.core.units import amount, duration, sentence
from truelap.features.cold.result import REMAINDER, WORK, ColdStart
from truelap.features.cold.view import main_causes
from truelap.features.doctor.result import Check, Checkup
from truelap.render.blocks import (
    BLUE,
    GREEN,
    GREY,
    MOST_LANES,
    ORANGE,
    RED,
    Axis,
    Block,
    Dot,
    Headlines,
    Lane,
    Lanes,
    Piece,
    Plot,
    Series,
    bar,
)
from truelap.render.grid import Grid, Row


def of_cold_start(cold: ColdStart) -> Iterator[Block]:
    times = {"first result after": cold.total, "first call": cold.first_call}
    yield Headlines({name: duration(t) for name, t in (times | {"steady": cold.steady}).items()})
    colours = {WORK: GREEN, REMAINDER: GREY}
    first = [(c, t, colours.get(c, ORANGE)) for c, t in main_causes(cold.calls[0]).items()]
    yield _waterfall("Where the first call goes", first, sentence(cold.method))
    parts = [("Python starts", cold.startup, GREY)]
    parts += [(f"setup: {cause}", time, BLUE) for cause, time in main_causes(cold.setup).items()]
    parts += [("first call", cold.first_call, ORANGE)]
    yield _waterfall("From the start of the process to the first result", parts, "")
    calls = [Dot(i, call.time, note=duration(call.time)) for i, call in enumerate(cold.calls, 1)]
    steady = Series("steady", [Dot(x, cold.steady) for x in (1, len(calls))], GREY, "guide")
    series = [steady, Series("calls", calls, ORANGE)]
    axes = Axis("call", "#", from_zero=False), Axis(scale="either")
    yield Plot("The first calls", *axes, series, wide=True)


def _waterfall(title: str, parts: list[tuple[str, float, str]], caption: str) -> Lanes:
    lanes, start, total = [], 0.0, sum(time for _, time, _ in parts)
    for name, time, colour in parts:
        text = f"{duration(time)}, {time / (total or 1):.0%}"
        lanes.append(Lane(name, text, [Piece(start, start + time, colour)]))
        start += time
    return Lanes(title, Axis(), lanes, caption)


def of_checkup(checkup: Checkup) -> Iterator[Block]:
    lanes = list(map(_check, checkup.checks[:MOST_LANES]))
    caption = "The dot is the time read over the known time, and the line what is allowed."
    yield Lanes("Self-check", Axis(unit="x", from_zero=False), lanes, caption, rules=[1])
    for device, ceilings in checkup.ceilings.items():
        bandwidths = {"GPU memory": ceilings.memory, "L2 cache": ceilings.l2}
        for name, unit, rates in (
            ("Arithmetic", "FLOP/s", ceilings.flops),
            ("Bandwidth", "B/s", bandwidths),
        ):
            bars = [bar(key, rate, GREEN, amount(rate, unit)) for key, rate in rates.items()]
            yield Lanes(f"{name} of {device}, as measured", Axis(unit=unit), bars)
    if checkup.all_reduce:
        dots = [
            Dot(row.nbytes, row.bus_bandwidth, note=duration(row.time))
            for row in checkup.all_reduce
        ]
        axes = Axis("size", "B", "log"), Axis(unit="B/s", scale="either")
        yield Plot("All-reduce: bus bandwidth", *axes, [Series("", dots, BLUE)], wide=True)
    yield Grid("Devices and versions", "", [], [], list(checkup.facts.items()))
    if unmeasured := [Row([c.name], c.method) for c in checkup.checks if c.measured is None]:
        yield Grid("Not measured", "", ["check"], unmeasured)


def _check(check: Check) -> Lane:
    if check.measured is None:
        return Lane(check.name, "not measured")
    text = f"{duration(check.measured)}, {'WRONG' if check.failed else 'ok'}"
    if not check.expected:
        return Lane(check.name, text)
    allowed = check.tolerance / check.expected
    dot = check.measured / check.expected, RED if check.failed else GREEN
    return Lane(check.name, text, interval=(1 - allowed, 1 + allowed), dot=dot)
