"""The view of `methods`."""

from collections.abc import Iterator
from itertools import groupby

from truelap.core.estimate import median_text
from truelap.core.units import duration
from truelap.features.timers.result import Methods
from truelap.features.timing import charts
from truelap.features.timing.view import as_benchmark, conclusion, timelines
from truelap.render import timeline_chart
from truelap.render.blocks import Block, Chart, Charts, Facts, Report, Row, Table, estimate_bar
from truelap.render.plots import Colour
from truelap.render.spreadsheet import Record, clock_record
from truelap.results.base import View


def report(methods: Methods) -> Report:
    timing = methods.timing
    return Report(methods.name, timing.hardware, conclusion(timing), _blocks(methods))


def _blocks(methods: Methods) -> Iterator[Block]:
    yield Charts(_charts(methods))
    for timer, group in groupby(methods.rows, key=lambda reading: reading.timer):
        readings = list(group)
        notes = [each.note if each.time else f"not measured: {each.note}" for each in readings]
        if len(set(notes)) == 1 and not readings[0].time:
            yield Facts([(timer, notes[0])])
        else:
            pairs = zip(readings, notes, strict=True)
            yield Table(timer, [Row(r.variant, [median_text(r.time)], note) for r, note in pairs])
    yield Facts([("fixed cost", _fixed_cost(methods))])


def _charts(methods: Methods) -> Iterator[Chart]:
    yield charts.headlines(timing := methods.timing)
    rows = [
        estimate_bar(row.name, row.time, Colour.GREEN if row.timer == "truelap" else Colour.BLUE)
        for row in methods.rows
        if row.time
    ]
    caption = f"The dotted line is {'device' if timing.device else 'wall'} time."
    truth = (timing.device or timing.wall).median
    yield Table("What each way of timing reads", rows, caption=caption, rules=[truth])
    yield from map(timeline_chart.of_call, filter(None, [timing.timeline]))


def _fixed_cost(methods: Methods) -> str:
    if methods.per_call is None or not methods.loops:
        return "not measured: the loops' times do not grow with their length"
    lengths = list(methods.loops)
    fitted = f"fitted over {lengths[0]} to {lengths[-1]} calls"
    if methods.fixed_cost is None:
        return f"lost in the noise, beside {duration(methods.per_call)} a call ({fitted})"
    return (
        f"a synchronised loop of n calls takes {duration(methods.fixed_cost)} + n x "
        f"{duration(methods.per_call)} ({fitted})"
    )


def records(methods: Methods) -> Iterator[Record]:
    for row in methods.rows:
        yield {"hardware": methods.timing.hardware, **clock_record(row.name, row.time, row.note)}


VIEW = View(
    report,
    records,
    benchmarks=lambda methods: [as_benchmark(methods.timing, methods.name, methods)],
    timelines=lambda methods: timelines(methods.timing),
)
