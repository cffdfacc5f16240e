"""What each way of timing really measured."""

from collections.abc import Iterator
from statistics import median

from truelap.core.stats.groups import fit_line
from truelap.core.stats.series import INTERVAL_BATCHES, median_interval
from truelap.features.timers.result import Reading
from truelap.features.timers.timers import Variant
from truelap.features.timing.result import Timing

HOST, EVENTS, TORCH, TRUELAP = "host timer", "CUDA events", "torch.utils.benchmark", "truelap"
_CLOCKS = {
    "wall": "latency: one call, until its work is done",
    "host": "until the call returns",
    "pipelined": "throughput: a call's share of a long loop",
    "device": "the GPU's work, without the gaps",
}
_NEAR = 1.25  # ratio within which two times count as the same, as timers run at different moments


def own_clocks(timing: Timing) -> Iterator[Reading]:
    for clock, meaning in _CLOCKS.items():
        time = getattr(timing, clock)
        yield Reading(TRUELAP, clock, time, meaning if time else timing.methods[clock])


def describe(timer: str, variant: Variant, seconds: float, timing: Timing) -> str:
    """What a reading of `seconds` measured, judged by its timer and by truelap's own clocks."""
    if timing.host == timing.wall:
        return "the whole call" if variant.whole_loop else "the whole call, and reading the clock"
    work = timing.device.median if timing.device else None
    after_return = timing.wall.median - timing.host.median
    if timer == EVENTS:
        if seconds < (work or after_return) / (1 + _NEAR):
            return "one stream, which misses the work"
        if work is None:
            return "one stream's work, and its gaps"
        if seconds < _NEAR * work:
            return "the GPU's work, and the gaps in it"
        return f"{1 - work / seconds:.0%} gaps, in which the GPU waits for the host"
    if not variant.synchronised:
        if seconds < timing.pipelined.median / _NEAR:
            return "launching only; the work ran on after it"
        if seconds > _NEAR * timing.host.median and timing.host.median < (work or 0) / _NEAR:
            return "launching, blocked by a full queue"
        return "the host only, which here is the limit"
    if timer == TORCH and timing.device is None and seconds < after_return / (1 + _NEAR):
        return "launching only; it waits just for PyTorch"
    if variant.whole_loop:
        return "throughput, and a share of the last wait"
    return "latency: launch, work and wake-up"


def fixed_cost(loops: dict[int, list[float]]) -> tuple[float | None, float | None]:
    """The intercept and slope of a loop's time over its length, fitted to each round by itself."""
    rounds = [times for times in zip(*loops.values(), strict=True) if min(times) > 0]
    if len(loops) < 2 or not rounds:
        return None, None
    intercepts, slopes = zip(*(fit_line(list(loops), times) for times in rounds), strict=True)
    above_noise = len(rounds) >= INTERVAL_BATCHES and median_interval(intercepts)[0] > 0
    slope = median(slopes)
    return median(intercepts) if above_noise else None, slope if slope > 0 else None
