"""The view of `bench`."""

from collections.abc import Iterator

from truelap.core.estimate import CLOCKS, Estimate, interval_text
from truelap.core.stats.series import INTERVAL_BATCHES
from truelap.core.units import duration, number, plural
from truelap.features.kernels import view as kernel_view
from truelap.features.timing import charts, view_parts
from truelap.features.timing.result import Timing
from truelap.render import timeline_chart
from truelap.render.blocks import Block, Charts, Facts, Report, Row, Table, bar, estimate_bar
from truelap.render.perfetto import NamedTimeline
from truelap.render.plots import Colour
from truelap.render.spreadsheet import Record, clock_record
from truelap.render.text import shortened
from truelap.results import findings
from truelap.results.base import Benchmark, Result, View
from truelap.results.benchmarks import benchmark_of
from truelap.results.verdicts import LIMITED_BY_GPU, Bound
from truelap.trace.kernel_table import launches_in
from truelap.trace.timeline import HOST, Timeline, Track

_SKEWED = 1.25  # a mean this many times the median shows a cost that comes only now and then
_MOST_KERNELS = 10  # rows; the rest are summed in one
_MOST_RANKS = 6  # rows: the slowest five and the fastest
_LONGEST_NOTE = 74  # characters of a name that fit on a line beneath its description


def report(timing: Timing) -> Report:
    setting = f"{timing.hardware}, {timing.cache} cache"
    return Report(timing.name, setting, conclusion(timing), _blocks(timing))


def _blocks(timing: Timing) -> Iterator[Block]:
    yield Charts([charts.headlines(timing)])
    yield _clocks(timing)
    missing = None if timing.device else f"not measured: {timing.methods.get('device', '')}"
    span = timing.span and f"{duration(timing.span)}; for a longer drift, set warmup or sustain"
    if (rate := timing.items_per_second) is not None:
        yield Facts([("throughput", f"{number(float(f'{rate:.3g}'))} items/s, by wall time")])
    yield Facts([("device", missing), ("method", _method(timing)), ("watched for", span or None)])
    yield from _ranks(timing)
    yield Charts(map(timeline_chart.of_call, filter(None, [timing.timeline])))
    yield from view_parts.blocks(timing)
    yield _kernels(timing)
    yield Charts(charts.details(timing))


def conclusion(timing: Timing) -> str:
    if timing.verdict == Bound.CPU:
        return f"CPU: a call takes {duration(timing.wall.median)}{_caveat(timing)}."
    if timing.device is None:
        return "Unknown: without device time, truelap cannot tell what limits the call."
    device, host = duration(timing.device.median), duration(timing.host.median)
    if timing.device.mean > _SKEWED * timing.device.median:
        device = f"{duration(timing.device.mean)} (on average)"
    if findings.slower_when_traced.among(timing.findings):
        device += " (read too high)"
    launches = plural(launches_in(timing.kernels), "launch")
    sentences = {
        Bound.DEVICE: f"the GPU's {device} of work limits the speed",
        Bound.TRANSFER: f"copies take most of the GPU's {device}, and limit the speed",
        Bound.SYNC: f"host and GPU wait for each other, so {device} of GPU work takes {host}",
        Bound.LAUNCH: f"the GPU waits while the host spends {host} on {launches}",
        Bound.HOST: f"the GPU works for {device}, and waits for {host} of host code",
        Bound.UNKNOWN: f"the GPU works for {device} and waits for the host, for a reason not known",
    }
    sentence = sentences.get(timing.verdict, f"the GPU works for {device}")
    return f"{timing.verdict.capitalize()}: {sentence}{view_parts.evidence(timing)}."


def _slower_on_average(timing: Timing) -> bool:
    return timing.pipelined.median > _SKEWED * timing.wall.median


def _caveat(timing: Timing) -> str:
    if findings.not_steady.among(timing.findings):
        return ", but that time is not steady"
    if _slower_on_average(timing):
        return f" typically, and {duration(timing.pipelined.median)} on average"
    return ""


def _clocks_of(timing: Timing) -> dict[str, Estimate]:
    """The clocks worth showing: those that do not just repeat wall time."""
    clocks = {"wall": timing.wall}
    if timing.host != timing.wall:
        clocks |= {"host": timing.host, "pipelined": timing.pipelined}
    elif _slower_on_average(timing):
        clocks["pipelined"] = timing.pipelined
    if len(timing.devices) > 1 or (timing.devices and not timing.device):
        clocks |= timing.devices
    elif timing.device:
        clocks["device"] = timing.device
    return clocks


def _clocks(timing: Timing) -> Table:
    rows = [
        estimate_bar(name, time, Colour.BLUE if name in CLOCKS[:3] else Colour.GREEN, _spread(time))
        for name, time in _clocks_of(timing).items()
    ]
    if timing.graph:
        rows.append(estimate_bar("CUDA graph", timing.graph.pipelined, Colour.ORANGE, "pipelined"))
    caption = "Wall time lasts until all work is done"
    if timing.host != timing.wall:
        caption += ", and host time until the call returns. Pipelined is a call's share of a loop"
    rows.append(Row("first call", [duration(timing.first_call)]))
    return Table("", rows, caption=f"{caption}.")


def _spread(time: Estimate) -> str:
    skewed = len(time.samples) >= INTERVAL_BATCHES and time.mean > _SKEWED * time.median
    return interval_text(time) + (f", mean {duration(time.mean)}" if skewed else "")


def _method(timing: Timing) -> str:
    count = len(timing.wall.samples)
    parts = [
        f"medians of {count} samples, 95% intervals within this run"
        if count >= INTERVAL_BATCHES
        else f"medians of few samples ({count}), too few for an interval",
        f"each sample averages {timing.batch} calls" if timing.batch > 1 else None,
        timing.still_attached and f"with CUPTI still attached ({timing.still_attached})",
        timing.instrument and f"device time by {timing.instrument}",
    ]
    return "; ".join(filter(None, parts))


def _ranks(timing: Timing) -> Iterator[Block]:
    if ordered := sorted(timing.ranks, key=lambda own: -own.wall.median):
        shown = [*ordered[:-1][: _MOST_RANKS - 1], ordered[-1]]
        lockstep = f"{len(ordered)} ran in lockstep, and the times above are the slowest rank's"
        yield Facts([("ranks", f"{lockstep}. Each rank's time includes its wait for the others.")])
        rows = [estimate_bar(f"rank {own.rank}", own.wall, Colour.BLUE) for own in shown]
        yield Table("Wall time by rank", rows)


def _kernels(timing: Timing) -> Table:
    # A row that sums a single kernel would save no space.
    rest = timing.kernels[_MOST_KERNELS:] if len(timing.kernels) > _MOST_KERNELS + 1 else ()
    rows = []
    for kernel in timing.kernels[: len(timing.kernels) - len(rest)]:
        gpu = f"{kernel.device}/" if timing.devices.keys() - {kernel.device} else ""
        cells = number(kernel.count), duration(kernel.time), f"{gpu}{kernel.stream}"
        colour = Colour.PINK if kernel.kind == "transfer" else Colour.GREEN
        note = shortened(kernel.name, _LONGEST_NOTE) if kernel.description else ""
        rows.append(bar(kernel_view.label(kernel), kernel.time, colour, *cells, note=note))
    if rest:
        time = sum(kernel.time for kernel in rest)
        cells_of_rest = number(launches_in(rest)), duration(time)
        rows.append(bar(f"{len(rest):,} more", time, Colour.GREY, *cells_of_rest))
    return Table("Kernels", rows, ["count", "time", "stream"], caption="In one call.")


def records(timing: Timing) -> Iterator[Record]:
    shared = {"hardware": timing.hardware, "cache": timing.cache, "verdict": timing.verdict}

    def record(name: str, time: Estimate | None, method: str) -> Record:
        return shared | clock_record(name, time, timing.methods.get(method, ""))

    yield from (record(clock, getattr(timing, clock), clock) for clock in CLOCKS)
    yield {**shared, "clock": "first_call", "median_s": timing.first_call, "samples": 1}
    yield from (record(f"wall, rank {own.rank}", own.wall, "wall") for own in timing.ranks)
    if timing.items is not None:
        yield {**shared, "clock": "throughput", "items_per_s": timing.items_per_second}
    if timing.graph:
        yield record("graph wall", timing.graph.wall, "graph")
        yield record("graph pipelined", timing.graph.pipelined, "graph")
    for name, load in (("burst", timing.burst), ("sustained", timing.sustained)):
        if load:
            yield record(name, load.time, "sustained")
    if threaded := timing.threaded:
        yield record(f"latency, {threaded.count} threads", threaded.latency, "threaded")


def as_benchmark(timing: Timing, name: str, within: Result) -> Benchmark:
    clocks = {clock: getattr(timing, clock) for clock in CLOCKS}
    usual = "device" if timing.verdict in LIMITED_BY_GPU else "wall"
    return benchmark_of(
        within, name, timing.hardware, clocks, usual, timing.cache, host_pace=timing.host_pace
    )


def timelines(timing: Timing) -> Iterator[NamedTimeline]:
    for own in timing.ranks or [timing]:
        host = Track(HOST, (0.0,), (own.host.median,), (0,), ("the call (median host time)",))
        untraced = Timeline((host,), f"No GPU work was traced: {own.methods.get('device')}")
        name = timing.name if own.rank is None else f"{timing.name}, rank {own.rank}"
        yield NamedTimeline(name, own.timeline or untraced, id(own))


VIEW = View(report, records, lambda timing: [as_benchmark(timing, timing.name, timing)], timelines)
