"""The pictures of `bench`: its headline figures, the roofline, and the samples."""

from collections import Counter
from collections.abc import Iterator, Sequence

from truelap.core.estimate import Estimate
from truelap.core.stats.series import quantile
from truelap.core.units import amount, duration, percent
from truelap.features.timing.result import Rate, Timing
from truelap.render.blocks import Chart, Headlines, Table, bar
from truelap.render.plots import Axis, Colour, Dot, Plot, Series, extremes
from truelap.results.verdicts import Bound

_MOST_BINS = 24  # of a histogram; narrower ones cannot be seen on a phone
_FEWEST_FOR_A_PLOT = 4  # samples; fewer show no trend
_FEWEST_FOR_A_HISTOGRAM = 10  # samples; fewer show no distribution


def headlines(timing: Timing) -> Headlines:
    figures = {"wall time": duration(timing.wall.median)}
    if timing.device:
        figures["device time"] = duration(timing.device.median)
    elif timing.verdict != Bound.CPU:
        figures["device time"] = "not measured"
    figures["first call"] = duration(timing.first_call)
    if timing.memory and timing.memory.peak is not None:
        figures["peak GPU memory"] = amount(timing.memory.peak, "B")
    return Headlines(figures)


def details(timing: Timing) -> Iterator[Chart]:
    if timing.roofline:
        yield from _roofline(timing.roofline.compute, timing.roofline.memory)
    yield from _samples("Wall time", timing.wall, Colour.BLUE, timing.warmup)
    if timing.device:
        yield from _samples("Device time", timing.device, Colour.GREEN)


def _roofline(compute: Rate | None, memory: Rate | None) -> Iterator[Chart]:
    rates = {"arithmetic": compute, "memory": memory}
    shares = {name: rate.share for name, rate in rates.items() if rate and rate.share}
    rows = [bar(name, share, Colour.GREEN, percent(share)) for name, share in shares.items()]
    yield Table("Share of the measured ceilings", rows, axis=Axis(unit="%"), rules=[1])
    if not (compute and compute.ceiling and memory and memory.ceiling and memory.amount):
        return
    intensity, ridge = compute.amount / memory.amount, compute.ceiling / memory.ceiling
    corners = min(intensity, ridge) / 10, ridge, max(intensity, ridge) * 10
    roof = [Dot(x, min(compute.ceiling, x * memory.ceiling)) for x in corners]
    note = f"{amount(compute.per_second, 'FLOP/s')} at {intensity:.3g} FLOPs a byte"
    ceiling = f"ceiling ({memory.ceiling_name}; {compute.ceiling_name})"
    series = [
        Series(ceiling, roof, Colour.GREY, "line"),
        Series(f"this call: {note}", [Dot(intensity, compute.per_second, note=note)], Colour.GREEN),
    ]
    axes = Axis("FLOPs a byte", "", "log"), Axis(unit="FLOP/s", scale="log")
    caption = "Left of the bend memory sets the limit, and right of it arithmetic."
    yield Plot("Roofline", *axes, series, caption, wide=True)


def _samples(
    name: str, time: Estimate, colour: str, warmup: Sequence[float] = ()
) -> Iterator[Plot]:
    if len(time.samples) < _FEWEST_FOR_A_PLOT:
        return
    warmup = warmup[-len(time.samples) :]
    median = [Dot(x, time.median) for x in (1, len(time.samples))]
    series = [
        Series("median", median, Colour.GREY, "guide"),
        Series("warm-up", extremes(warmup, 1 - len(warmup)), Colour.GREY, "dots"),
        Series("samples", extremes(time.samples, 1), colour, "dots"),
    ]
    clock = Axis(scale="either", from_zero=False)
    yield Plot(f"{name}, in the order taken", Axis("sample", "#", from_zero=False), clock, series)
    if len(time.samples) >= _FEWEST_FOR_A_HISTOGRAM and min(time.samples) < max(time.samples):
        yield _histogram(name, time, colour)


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
    caption = "The dotted line is the median."
    if far:
        caption += f" Outliers not drawn: {far:,}, up to {duration(max(time.samples))}."
    axes = Axis(from_zero=False), Axis("samples", "#")
    series = [Series("", steps, colour, "area")]
    return Plot(f"{name}, distribution", *axes, series, caption, rules=[time.median])
