"""The view of `cold_start`."""

from collections.abc import Iterator

from truelap.core.estimate import estimate
from truelap.core.units import amount, duration, times
from truelap.features.cold.cause_names import REMAINDER, WORK
from truelap.features.cold.result import ColdStart, Stage
from truelap.render.blocks import Block, Charts, Facts, Headlines, Piece, Report, Row, Table, bar
from truelap.render.plots import Axis, Colour
from truelap.render.spreadsheet import Record
from truelap.results import findings
from truelap.results.base import Benchmark, View
from truelap.results.benchmarks import benchmark_of

_SLOWER = 1.25  # times the steady time; a single call can differ by less from noise alone
_WORTH_NAMING = 0.1  # share of the time; smaller causes would clutter a sentence
_NEGLIGIBLE = 0.005  # share of the time; smaller causes would show as 0%, so they share a row
_SMALLEST_GROWTH = 1 << 20  # bytes of new memory; Python's own objects can account for less
_COLD_CACHES = 50e-6  # seconds that any code may need the first time, to fill the CPU's caches


def report(cold: ColdStart) -> Report:
    setting = f"{cold.hardware}, new process, {cold.caches} compile caches"
    return Report(cold.name, setting, conclusion(cold), _blocks(cold))


def _blocks(cold: ColdStart) -> Iterator[Block]:
    times = {"first result after": cold.total, "first call": cold.first_call, "steady": cold.steady}
    yield Charts([Headlines({name: duration(time) for name, time in times.items()})])
    way = {"Python starts": cold.startup, "setup": cold.setup.time, "first call": cold.first_call}
    yield _waterfall("To the first result", way, Colour.BLUE)
    if list(cold.setup.causes) != [REMAINDER]:
        yield _waterfall("The setup", _main_causes(cold.setup), Colour.BLUE)
    yield _waterfall("The first call", _main_causes(cold.calls[0]), Colour.ORANGE)
    later = [
        bar(f"call {number}", call.time, Colour.ORANGE, note=_why_slow(call, cold))
        for number, call in enumerate(cold.calls[1:], 2)
    ]
    yield Table("Later calls", [*later, bar("steady", cold.steady, Colour.GREY)])
    held = (
        f"The first result ({amount(cold.result_bytes, 'B')}) was still held, as in `y = f()`, so "
        "the second call needed new memory. Later calls reuse the memory of those two."
    )
    second_call = held if _second_call_needs_memory(cold) else ""
    yield Facts([("call 2", second_call), ("method", cold.method)])


def _waterfall(title: str, parts: dict[str, float], colour: str) -> Table:
    rows, start, total = [], 0.0, sum(parts.values())
    for name, time in parts.items():
        own = {WORK: Colour.GREEN, REMAINDER: Colour.GREY}.get(name, colour)
        cells = duration(time), f"{time / (total or 1):.0%}"
        rows.append(Row(name, cells, pieces=[Piece(start, start + time, own)]))
        start += time
    return Table(title, rows, [duration(total)], Axis(spans=[total]))


def conclusion(cold: ColdStart) -> str:
    first = f"The first call takes {duration(cold.first_call)}"
    if findings.preloaded.among(cold.findings):
        return f"Incomplete: {first[0].lower()}{first[1:]}, but without some of its imports."
    if not cold.steady or cold.first_call < _SLOWER * cold.steady + _COLD_CACHES:
        return f"{first}, and later ones {duration(cold.steady)}: it has little to set up."
    slower = f"{first}, {times(cold.first_call / cold.steady)} a steady one"
    extra = {cause: time for cause, time in cold.causes.items() if cause != WORK}
    large = sorted(extra, key=extra.__getitem__, reverse=True)[:3]
    large = [cause for cause in large if extra[cause] > _WORTH_NAMING * sum(extra.values())]
    parts = [
        f"{extra[cause] / cold.first_call:.0%} {'is unexplained' if cause == REMAINDER else cause}"
        for cause in large
    ]
    return f"{slower}: {', '.join(parts)}." if parts else f"{slower}."


def _main_causes(stage: Stage) -> dict[str, float]:
    """A stage's causes, with the negligible ones summed in one row."""
    rows = dict(stage.causes)
    small = [c for c in rows if rows[c] < _NEGLIGIBLE * stage.time and c not in (WORK, REMAINDER)]
    if len(small) > 1:
        rows[f"{len(small)} small causes"] = sum(map(rows.pop, small))
        rows[REMAINDER] = rows.pop(REMAINDER, 0.0)
    return rows


def _why_slow(call: Stage, cold: ColdStart) -> str:
    if call.time < _SLOWER * cold.steady:
        return ""
    notes = [
        cause
        for cause, seconds in call.causes.items()
        if cause not in (WORK, REMAINDER) and seconds > _WORTH_NAMING * call.time
    ]
    if call.new_memory >= _SMALLEST_GROWTH:
        notes.append(f"took {amount(call.new_memory, 'B')} of new memory")
    return ", ".join(notes)


def _second_call_needs_memory(cold: ColdStart) -> bool:
    """Whether call 2, unlike call 3, grew the pool by about a result's size, and was slower."""
    if len(cold.calls) < 3 or cold.result_bytes < _SMALLEST_GROWTH:
        return False
    second, third = cold.calls[1:3]
    grew = second.new_memory >= cold.result_bytes / 2 > third.new_memory
    return grew and second.time > _SLOWER * cold.steady


def records(cold: ColdStart) -> Iterator[Record]:
    times = {"python start": cold.startup, "setup": cold.setup.time}
    times |= {f"setup: {cause}": time for cause, time in cold.setup.causes.items()}
    times["first_call"] = cold.first_call
    times |= {f"first_call: {cause}": time for cause, time in cold.causes.items()}
    times |= {f"call {i}": call.time for i, call in enumerate(cold.calls[1:], 2)}
    shared = {"hardware": cold.hardware, "cache": cold.caches, "method": cold.method}
    for name, time in (times | {"steady": cold.steady}).items():
        yield {**shared, "clock": name, "median_s": time}


def benchmarks(cold: ColdStart) -> Iterator[Benchmark]:
    name = f"{cold.name} (first call, {cold.caches} compile caches)"
    clocks = {"wall": estimate([cold.first_call])}
    yield benchmark_of(cold, name, cold.hardware, clocks, repeated=False)


VIEW = View(report, records, benchmarks)
