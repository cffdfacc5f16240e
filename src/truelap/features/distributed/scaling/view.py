"""The view of `truelap scale`."""

from collections.abc import Iterator

from truelap.core.units import duration, duration_or_dash, number, plural
from truelap.features.distributed.job import charts
from truelap.features.distributed.job.result import Job
from truelap.features.distributed.job.view import as_benchmark, job_records
from truelap.features.distributed.scaling import result
from truelap.features.distributed.scaling.result import Scaling, Size
from truelap.render.blocks import Block, Chart, Charts, Facts, Report, Row, Table
from truelap.render.plots import Axis, Colour, Dot, Plot, Series
from truelap.render.spreadsheet import Record
from truelap.results.base import Benchmark, View

_CAUSES = {
    "communication": "communication",
    "waiting": "waiting for slower ranks",
    "compute": "slower compute",
}
_MOST_LISTED = 8  # ranks whose steps are listed; more would not fit a line, and get a range
_NEAR_PERFECT = 0.95  # efficiency from which the loss is too small to name a cause for


def report(scaling: Scaling) -> Report:
    threads = f"{plural(scaling.threads, 'thread')} a rank"
    setting = f"{scaling.hardware}, {threads}" if scaling.hardware else threads
    return Report(scaling.name, setting, conclusion(scaling), _blocks(scaling))


def _blocks(scaling: Scaling) -> Iterator[Block]:
    yield Charts(_charts(scaling))
    step = "lap" if scaling.unit == "laps" else "step"
    rows = list(map(_row, scaling.rows))
    for guess in scaling.projections:
        cells = "", "projected", f"{guess.speedup:.2f}x", f"{guess.efficiency:.0%}"
        rows.append(Row(str(guess.ranks), cells))
    yield Table("Ranks", rows, [step, f"{scaling.unit}/s", "speed-up", "efficiency"])
    losing = [size for size in scaling.rows if size.lost and size.speedup != 1]
    yield Table("Efficiency lost to", [*map(_losses, losing)], list(_CAUSES))
    jobs = [size.job for size in scaling.rows if size.job.latency]
    starts = {job.ranks: (job.process_start, job.group_setup, job.first_step) for job in jobs}
    rows = [Row(plural(n, "rank"), [*map(duration_or_dash, starts[n])]) for n in starts]
    yield Table("Start-up", rows, ["process", "group set-up", f"first {step}"])
    each = [(f"{j.ranks} ranks", f"{step} by rank: {_latencies(j)}") for j in jobs if j.ranks > 1]
    yield Facts([*each, *scaling.methods.items()])


def _latencies(job: Job) -> str:
    if len(times := job.latencies.values()) > _MOST_LISTED:
        return f"{duration(min(times))} to {duration(max(times))}"
    return ", ".join(map(duration, times))


def _row(size: Size) -> Row:
    if size.error or not (size.latency and size.throughput and size.speedup and size.efficiency):
        return Row(str(size.ranks), ["-"] * 4, size.error or "")
    rate = number(round(size.throughput, 1))
    figures = [duration(size.latency.mean), rate, f"{size.speedup:.2f}x", f"{size.efficiency:.0%}"]
    return Row(str(size.ranks), figures)


def _losses(size: Size) -> Row:
    lost = [min(max(size.lost.get(cause, 0.0), -1e6), 1e6) for cause in _CAUSES]
    return Row(plural(size.ranks, "rank"), [f"{round(100 * share)}%" for share in lost])


def conclusion(scaling: Scaling) -> str:
    measured = [size for size in scaling.rows if size.speedup and size.efficiency]
    failed = [size for size in scaling.rows if size.error]
    rest = "".join(f"; the job failed with {plural(size.ranks, 'rank')}" for size in failed)
    rest += "; but no process group was set up" if result.lacks_a_group(scaling.rows) else ""
    rest += "; the remaining sizes were interrupted" if scaling.interrupted else ""
    if len(measured) < 2:
        count = "one" if measured else "none"
        return f"Scaling needs runs at two numbers of ranks, and {count} was measured{rest}."
    base, last = measured[0], measured[-1]
    gives = f"{last.ranks} ranks give {last.speedup:.2f}x the throughput of {base.ranks}"
    if result.shares_hardware(last):
        return f"Not a measure of scaling, as ranks share hardware: {gives}{rest}."
    sentence = f"{scaling.scaling.capitalize()} scaling: {gives}, {last.efficiency:.0%} efficiency"
    if (last.efficiency or 1) < _NEAR_PERFECT:
        cause = max(_CAUSES, key=lambda name: last.lost.get(name, 0.0))
        named = cause == "waiting" and last.straggler is not None
        words = f"waiting for rank {last.straggler}" if named else _CAUSES[cause]
        sentence += f"; the largest loss is {words}"
    return f"{sentence}{rest}."


def _charts(scaling: Scaling) -> Iterator[Chart]:
    if measured := [size for size in scaling.rows if size.speedup and size.ranks > 0]:
        yield _against_the_ideal(scaling, measured[0].ranks)
        yield charts.steps("Where a step goes at each size", [size.job for size in measured])
        yield from charts.heat_map(measured[-1].job, f"The ranks, at {measured[-1].ranks}")


def _against_the_ideal(scaling: Scaling, base: int) -> Plot:
    speedups = [(size.ranks, size.speedup) for size in scaling.rows if size.speedup]
    found = [Dot(ranks, speedup, note=f"{speedup:.2f}x") for ranks, speedup in speedups]
    guessed = [Dot(each.ranks, each.speedup) for each in scaling.projections]
    counts = sorted({dot.x for dot in (*found, *guessed)})
    series = [
        Series("ideal", [Dot(ranks, ranks / base) for ranks in counts], Colour.GREY, "guide"),
        Series("projected, not measured", guessed, Colour.ORANGE, "rings"),
        Series("measured", found, Colour.GREEN),
    ]
    ticks = {ranks: f"{ranks:.0f}" for ranks in counts if len(counts) <= charts.MOST_NAMED}
    x = Axis("ranks", "#", "either", from_zero=False, ticks=ticks)
    return Plot("Speed-up against the ideal", x, Axis(unit="x", scale="either"), series, wide=True)


def records(scaling: Scaling) -> Iterator[Record]:
    for size in scaling.rows:
        own = {key: getattr(size, key) for key in ("throughput", "speedup", "efficiency")}
        own |= {f"lost_{cause}": share for cause, share in size.lost.items()}
        whole, *members = job_records(size.job)
        yield from (whole | own | {"method": size.error or scaling.scaling}, *members)


def benchmarks(scaling: Scaling) -> Iterator[Benchmark]:
    return (as_benchmark(size.job, scaling) for size in scaling.rows)


VIEW = View(report, records, benchmarks)
