"""From paired rounds to verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from truelap.core.stats.sequential import anytime_interval
from truelap.core.units import ratio_text
from truelap.features.comparison.result import Candidate, Judgement
from truelap.features.timing.result import Timing
from truelap.features.timing.verdict import GPU_SETS_THE_PACE
from truelap.measure.rounds import Round
from truelap.results.base import Estimate, Finding, estimate

_SHORTEST = 1e-12  # a clock can read zero, and a ratio must not
_CLOCKS_APART, _FAR_APART = 1.03, 2
_PLACEMENT = 1.05
_SKEWED, _SPIKE, _SEVERAL = 1.25, 1.5, 3


def usual_clock(timings: Sequence[Timing]) -> tuple[str, str]:
    """With the reason. It is chosen before the rounds, so that their outcome cannot sway it."""
    if all(t.verdict in GPU_SETS_THE_PACE and t.kernels and has_device_time(t) for t in timings):
        return "device", "the GPU sets every candidate's pace"
    if any(timing.device for timing in timings):
        return "wall", "the GPU does not set every candidate's pace"
    return "wall", "there is no device time"


def has_device_time(timing: Timing) -> bool:
    return bool(timing.device and timing.device.median)


def judge(rounds: Sequence[Round], name: str, first: str, band: float, alpha: float) -> Judgement:
    ratios = _ratios(rounds, name, first)
    interval = anytime_interval(ratios, alpha)
    low, high = interval or (min(ratios), max(ratios))
    verdict = "inconclusive"
    if name == first or (interval and 1 / (1 + band) <= low and high <= 1 + band):
        verdict = "equivalent"
    elif interval and (low > 1 + band or high < 1 / (1 + band)):
        verdict = "slower" if low > 1 else "faster"
    own, firsts = (max(fmean(r[who].mean for r in rounds), _SHORTEST) for who in (name, first))
    ratio = Estimate(median(ratios), own / firsts, low, high, tuple(ratios))
    return Judgement(estimate([turns[name].median for turns in rounds]), ratio, verdict)


def order_effect(rounds: Sequence[Round], name: str, first: str) -> float | None:
    after = [turns for turns in rounds if list(turns).index(name) > list(turns).index(first)]
    before = [turns for turns in rounds if list(turns).index(name) < list(turns).index(first)]
    if not (after and before):
        return None
    return median(_ratios(after, name, first)) / median(_ratios(before, name, first))


def _ratios(rounds: Sequence[Round], name: str, first: str) -> list[float]:
    return [max(r[name].median, _SHORTEST) / max(r[first].median, _SHORTEST) for r in rounds]


def about_candidate(
    candidate: Candidate, first: str, rounds: Sequence[Round], own_memory: bool
) -> Iterator[Finding]:
    if candidate.outputs_differ:
        return
    name, ratio = candidate.name, candidate.ratio
    if _clocks_disagree(candidate.clocks):
        device, wall = (ratio_text(candidate.clocks[c].ratio.median) for c in ("device", "wall"))
        yield Finding(
            "clocks-disagree",
            f"{name} takes {device} the device time of {first}, but {wall} its wall time.",
            "Wall time is what an eager caller waits for. Device time is what counts inside a CUDA "
            "graph, or while other work keeps the GPU busy. Choose with clock.",
        )
    spikes = [_spikes(rounds, who) for who in (name, first)]
    skew = ratio.mean / ratio.median
    if max(skew, 1 / skew) > _SKEWED and max(spikes) >= _SEVERAL * max(1, min(spikes)):
        yield Finding(
            "mean-differs",
            f"{name} takes {ratio_text(ratio.median)} the time of {first} as a rule, but "
            f"{ratio_text(ratio.mean)} on average: one has a cost that comes now and then.",
            "The verdict is about the usual call. To include that cost, time a loop of many calls.",
        )
    small = max(ratio.median, 1 / ratio.median) < _PLACEMENT
    if own_memory and small and candidate.verdict in ("faster", "slower"):
        yield Finding(
            "placement",
            f"{name} and {first} work on different arrays, and where those lie in memory can "
            "alone make a few percent.",
            "Give both the same arrays as arguments, or repeat this in several processes.",
        )


def _clocks_disagree(clocks: Mapping[str, Judgement]) -> bool:
    if "device" not in clocks or "wall" not in clocks:
        return False
    one, other = sorted((clocks["device"], clocks["wall"]), key=lambda j: j.ratio.median)
    apart = _CLOCKS_APART if one.verdict != other.verdict else _FAR_APART
    return other.ratio.low > apart * one.ratio.high


def _spikes(rounds: Sequence[Round], name: str) -> int:
    usual = median(turns[name].median for turns in rounds)
    return sum(turns[name].mean > _SPIKE * usual for turns in rounds)
