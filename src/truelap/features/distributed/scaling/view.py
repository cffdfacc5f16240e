"""The report of `truelap scale`."""

from collections.abc import Iterator

from truelap.core.units import duration, number, plural
from truelap.features.distributed.job.diagnosis import NOT_SCALING
from truelap.features.distributed.job.result import Scaling, Size
from truelap.render.grid import Grid, Row, as_text
from truelap.render.layout import label, wrap

_CAUSES = {
    "communication": "communication",
    "waiting": "waiting for slower ranks",
    "compute": "slower compute",
}
_MOST_LISTED = 8
_NEAR_PERFECT = 0.95


def title(scaling: Scaling) -> tuple[str, str]:
    threads = f"{plural(scaling.threads, 'thread')} a rank"
    return scaling.name, ", ".join(filter(None, (scaling.hardware, threads)))


def _step(scaling: Scaling) -> str:
    return "lap" if scaling.unit == "laps" else "step"


def sizes(scaling: Scaling) -> Grid:
    header = ["ranks", _step(scaling), f"{scaling.unit}/s", "speed-up", "efficiency"]
    header += ["lost: comm.", "waiting", "compute"]
    rows = [_row(size) for size in scaling.rows]
    for guess in scaling.projections:
        figures = [f"{guess.speedup:.2f}x", f"{guess.efficiency:.0%}"]
        rows.append(Row([f"{guess.ranks}", "", "projected", *figures, "", "", ""]))
    return Grid("Sizes", "", header, rows, list(scaling.methods.items()))


def lines(scaling: Scaling) -> Iterator[str]:
    yield from as_text(sizes(scaling))
    if measured := [size for size in scaling.rows if size.job.latency]:
        header = ["ranks", "process start", "group set-up", f"first {_step(scaling)}"]
        yield from as_text(Grid("", "", header, [_start_up(size) for size in measured]))
    for size in (size for size in measured if size.ranks > 1):
        times = list(size.latencies.values())
        each = ", ".join(map(duration, times))
        if len(times) > _MOST_LISTED:
            each = f"{duration(min(times))} to {duration(max(times))}"
        yield from wrap(label(f"{size.ranks} ranks"), f"each one's {_step(scaling)}: {each}")
    for name, text in scaling.methods.items():
        yield from wrap(label(name), text)


def _row(size: Size) -> Row:
    if size.error or not (size.latency and size.throughput and size.speedup and size.efficiency):
        return Row([str(size.ranks), *["-"] * 4, "", "", ""], size.error or "")
    lost = [size.lost.get(cause, 0.0) for cause in _CAUSES]
    shares = [
        f"{round(100 * min(max(share, -1e6), 1e6))}%" if size.speedup != 1 else "" for share in lost
    ]
    rate = number(round(size.throughput, 1))
    figures = [duration(size.latency.mean), rate, f"{size.speedup:.2f}x", f"{size.efficiency:.0%}"]
    return Row([str(size.ranks), *figures, *shares])


def _start_up(size: Size) -> Row:
    times = size.job.process_start, size.job.group_setup, size.job.first_step
    return Row([str(size.ranks), *("-" if time is None else duration(time) for time in times)])


def conclusion(scaling: Scaling) -> str:
    measured = [size for size in scaling.rows if size.speedup and size.efficiency]
    failed = [size for size in scaling.rows if size.error]
    rest = f"; it failed at size {', '.join(str(size.ranks) for size in failed)}" if failed else ""
    rest += "; but the ranks never formed a group" * ("no group" in scaling.methods)
    rest += "; the rest was interrupted" * scaling.interrupted
    if len(measured) < 2:
        return f"Scaling needs two sizes, and {'one' if measured else 'none'} was measured{rest}."
    base, last = measured[0], measured[-1]
    gives = f"{last.ranks} ranks give {last.speedup:.2f}x the throughput of {base.ranks}"
    if any(finding.code in NOT_SCALING for finding in last.job.findings):
        return f"Not a measure of scaling, as ranks share hardware: {gives}{rest}."
    sentence = f"{scaling.scaling.capitalize()} scaling: {gives}, {last.efficiency:.0%} efficiency"
    if (last.efficiency or 1) < _NEAR_PERFECT:
        cause = max(_CAUSES, key=lambda name: last.lost.get(name, 0.0))
        named = cause == "waiting" and last.straggler is not None
        words = f"waiting for rank {last.straggler}" if named else _CAUSES[cause]
        sentence += f"; the largest loss is {words}"
    return f"{sentence}{rest}."
