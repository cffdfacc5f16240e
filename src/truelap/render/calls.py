"""The figures of `bench` and `methods`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from truelap.core.stats.series import quantile
from truelap.core.units import amount, duration, number, percent, sentence
from truelap.features.timers.result import Methods
from truelap.features.timing.result import Timing
from truelap.features.timing.result_parts import Rate
from truelap.features.timing.view import clocks_of, method_of
from truelap.render import timeline_chart
from truelap.render.blocks import (
    BLUE,
    GREEN,
    GREY,
    MOST_LANES,
    ORANGE,
    PINK,
    Axis,
    Block,
    Dot,
    Headlines,
    Lane,
    Lanes,
    Plot,
    Series,
    bar,
    estimate_bar,
    first_of,
)
from truelap.render.grid import Grid
from truelap.render.layout import shortened
from truelap.results.base import Estimate

_MOST_KERNELS, _MOST_DOTS, _MOST_BINS = 10, 300, 24
_FEWEST_FOR_A_PLOT, _FEWEST_FOR_A_SHAPE = 4, 10
_LONGEST_NAME = 52
_HOST_CLOCKS = ("wall", "host", "pipelined")


def of_timing(timing: Timing) -> Iterator[Block]:
    yield _headlines(timing)
    yield _clocks(timing)
    if timing.timeline:
        yield timeline_chart.of_call(timing.timeline)
    if timing.kernels:
        yield _kernels(timing)
    if timing.roofline:
        yield from _roofline(timing.roofline.compute, timing.roofline.memory, timing)
    if timing.ranks:
        slowest = sorted(timing.ranks, key=lambda own: -own.wall.median)[:MOST_LANES]
        lanes = [estimate_bar(f"rank {own.rank}", own.wall, BLUE) for own in slowest]
        caption = "Each with its wait for the others."
        caption += first_of(len(timing.ranks), MOST_LANES, "ranks")
        yield Lanes("Wall time by rank", Axis(), lanes, caption)
    yield from _samples("Wall time", timing.wall, BLUE, timing.warmup)
    if timing.device:
        yield from _samples("Device time", timing.device, GREEN)


def _headlines(timing: Timing) -> Headlines:
    figures = {"wall time": duration(timing.wall.median)}
    if timing.device:
        figures["device time"] = duration(timing.device.median)
    elif timing.verdict != "cpu":
        figures["device time"] = "not measured"
    figures["first call"] = duration(timing.first_call)
    if timing.memory and timing.memory.peak is not None:
        figures["peak GPU memory"] = amount(timing.memory.peak, "B")
    return Headlines(figures)


def _clocks(timing: Timing) -> Lanes:
    lanes = [
        estimate_bar(name, time, BLUE if name in _HOST_CLOCKS else GREEN)
        for name, time in clocks_of(timing).items()
    ]
    further = {
        "as a CUDA graph": timing.graph and timing.graph.pipelined,
        "in a burst": timing.burst and timing.burst.time,
        "sustained": timing.sustained and timing.sustained.time,
        "from several threads": timing.threaded and timing.threaded.latency,
    }
    lanes += [estimate_bar(name, time, ORANGE) for name, time in further.items() if time]
    caption = "Wall time lasts until all work is done"
    if timing.host != timing.wall:
        caption += ", host time until the call returns; pipelined is a call's share of a loop"
    if not timing.device:
        caption += f". Device time was not measured: {timing.methods.get('device', '')}"
    return Lanes("Clocks", Axis(), lanes, f"{caption}. {sentence(method_of(timing))}")


def _kernels(timing: Timing) -> Lanes:
    lanes = [
        bar(
            shortened(kernel.name, _LONGEST_NAME),
            kernel.time,
            PINK if kernel.kind == "transfer" else GREEN,
            f"{duration(kernel.time)} ({number(kernel.count)})",
        )
        for kernel in timing.kernels[:_MOST_KERNELS]
    ]
    if rest := timing.kernels[_MOST_KERNELS:]:
        lanes.append(bar(f"{len(rest):,} more", sum(kernel.time for kernel in rest), GREY))
    return Lanes("Kernels", Axis(), lanes, "In one call, with the number of launches in brackets.")


def _roofline(compute: Rate | None, memory: Rate | None, timing: Timing) -> Iterator[Block]:
    caption = sentence(f"counted: {timing.methods.get('roofline', '')}")
    rates = ("arithmetic", "FLOP/s", compute), ("memory", "B/s", memory)
    lanes = [
        bar(
            f"{name}: {amount(rate.per_second, unit)} of {amount(rate.ceiling, unit)}",
            rate.share or 0,
            GREEN,
            f"{percent(rate.share or 0)} ({rate.ceiling_name})",
        )
        for name, unit, rate in rates
        if rate and rate.ceiling
    ]
    if lanes:
        yield Lanes("Share of the measured ceilings", Axis(unit="%"), lanes, caption, rules=[1])
    if not (compute and compute.ceiling and memory and memory.ceiling and memory.amount):
        return
    intensity, ridge = compute.amount / memory.amount, compute.ceiling / memory.ceiling
    corners = min(intensity, ridge) / 10, ridge, max(intensity, ridge) * 10
    roof = [Dot(x, min(compute.ceiling, x * memory.ceiling)) for x in corners]
    note = f"{amount(compute.per_second, 'FLOP/s')} at {intensity:.3g} FLOPs a byte"
    yield Plot(
        "Roofline",
        Axis("FLOPs a byte", "", "log"),
        Axis(unit="FLOP/s", scale="log"),
        [
            Series(f"ceiling ({memory.ceiling_name}; {compute.ceiling_name})", roof, GREY, "line"),
            Series(f"this call: {note}", [Dot(intensity, compute.per_second, note=note)], GREEN),
        ],
        "Left of the bend memory sets the limit, and right of it arithmetic.",
        wide=True,
    )


def _samples(
    name: str, time: Estimate, colour: str, warmup: Sequence[float] = ()
) -> Iterator[Plot]:
    if len(time.samples) < _FEWEST_FOR_A_PLOT:
        return
    warmup = warmup[-len(time.samples) :]
    series = [
        Series("median", [Dot(x, time.median) for x in (1, len(time.samples))], GREY, "guide"),
        Series("warm-up", extremes(warmup, 1 - len(warmup)), GREY, "dots"),
        Series("samples", extremes(time.samples, 1), colour, "dots"),
    ]
    clock = Axis(scale="either", from_zero=False)
    yield Plot(f"{name}, in the order taken", Axis("sample", "#", from_zero=False), clock, series)
    if len(time.samples) >= _FEWEST_FOR_A_SHAPE and min(time.samples) < max(time.samples):
        yield _histogram(name, time, colour)


def extremes(values: Sequence[float], first: int) -> list[Dot]:
    """All of a short series. Of a long one each stretch's least and most, so no spike is lost."""
    size = -(-2 * len(values) // _MOST_DOTS) if len(values) > _MOST_DOTS else 1
    stretches = (range(at, min(at + size, len(values))) for at in range(0, len(values), size))
    kept = {pick(some, key=values.__getitem__) for some in stretches for pick in (min, max)}
    return [Dot(first + i, values[i]) for i in sorted(kept)]


def _histogram(name: str, time: Estimate, colour: str) -> Plot:
    lower, upper = (quantile(time.samples, share) for share in (0.25, 0.75))
    fence = upper + 6 * (upper - lower) if upper > lower else max(time.samples)
    near = [sample for sample in time.samples if sample <= fence]
    low, bins = min(near), min(_MOST_BINS, 2 + int(2 * len(near) ** 0.4))
    width = (max(near) - low) / bins or 1e-9
    counts = Counter(min(int((sample - low) / width), bins - 1) for sample in near)
    steps = [
        Dot(low + (i + side) * width, counts[i], (0, counts[i]))
        for i in range(bins)
        for side in (0, 1)
    ]
    far = len(time.samples) - len(near)
    beyond = f" Beyond the edge: {far:,}, up to {duration(max(time.samples))}." if far else ""
    return Plot(
        f"{name}, distribution",
        Axis(from_zero=False),
        Axis("samples", "#"),
        [Series("", steps, colour, "area")],
        f"The dotted line is the median.{beyond}",
        rules=[time.median],
    )


def of_methods(methods: Methods) -> Iterator[Block]:
    timing = methods.timing
    yield _headlines(timing)
    lanes = [
        estimate_bar(row.name, row.time, GREEN if row.timer == "truelap" else BLUE)
        if row.time
        else Lane(row.name, "not measured")
        for row in methods.rows
    ]
    truth = timing.device or timing.wall
    caption = f"The dotted line is {'device' if timing.device else 'wall'} time."
    yield Lanes("What each way of timing reads", Axis(), lanes, caption, rules=[truth.median])
    yield Grid("What each one measures", "", [], [], [(row.name, row.note) for row in methods.rows])
    if timing.timeline:
        yield timeline_chart.of_call(timing.timeline)
