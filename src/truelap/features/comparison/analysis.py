"""From paired rounds to verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from truelap.core.estimate import Estimate, estimate
from truelap.core.stats.sequential import anytime_interval
from truelap.features.comparison.result import Candidate, Judgement
from truelap.features.timing.result import Timing
from truelap.measure.rounds import Round
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.results.verdicts import LIMITED_BY_GPU, Speed

_SHORTEST = 1e-12  # seconds; it stands in for a reading of zero, so that ratios stay finite
_CLOCKS_DIFFER = 1.03  # factor between two clocks' ratios that matters if their verdicts differ
_CLOCKS_FAR_APART = 2  # the factor that matters even if their verdicts agree
_PLACEMENT = 1.05  # the largest ratio that the arrays' places in memory could explain
_SKEWED = 1.25  # factor between the ratios of means and of medians that shows an occasional cost
_SPIKE = 1.5  # times a candidate's median; a turn with a higher mean had a slow call
_MORE_SPIKES = 3  # times the other candidate's count; the machine's own spikes hit both alike


def default_clock(timings: Sequence[Timing]) -> tuple[str, str]:
    """The clock to judge on, and why. It is chosen before the rounds, so they cannot sway it."""
    if all(t.verdict in LIMITED_BY_GPU and t.kernels and has_device_time(t) for t in timings):
        return "device", "the GPU limits every candidate's speed"
    if any(timing.device for timing in timings):
        return "wall", "the GPU does not limit every candidate's speed"
    return "wall", "there is no device time"


def has_device_time(timing: Timing) -> bool:
    return bool(timing.device and timing.device.median)


def judge(rounds: Sequence[Round], name: str, first: str, band: float, alpha: float) -> Judgement:
    ratios = _ratios(rounds, name, first)
    interval = anytime_interval(ratios, alpha)
    low, high = interval or (min(ratios), max(ratios))
    verdict = Speed.INCONCLUSIVE
    if name == first or (interval and 1 / (1 + band) <= low and high <= 1 + band):
        verdict = Speed.EQUIVALENT
    elif interval and (low > 1 + band or high < 1 / (1 + band)):
        verdict = Speed.SLOWER if low > 1 else Speed.FASTER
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
    if candidate.is_wrong:
        return
    name, ratio = candidate.name, candidate.ratio
    if _clocks_disagree(candidate.clocks):
        device, wall = (candidate.clocks[c].ratio.median for c in ("device", "wall"))
        yield findings.clocks_disagree(
            candidate=name, baseline=first, device_ratio=device, wall_ratio=wall
        )
    spikes = [_spikes(rounds, who) for who in (name, first)]
    skew = ratio.mean / ratio.median
    if max(skew, 1 / skew) > _SKEWED and max(spikes) >= _MORE_SPIKES * max(1, min(spikes)):
        yield findings.mean_differs(
            candidate=name, baseline=first, ratio=ratio.median, mean_ratio=ratio.mean
        )
    small = max(ratio.median, 1 / ratio.median) < _PLACEMENT
    if own_memory and small and candidate.verdict in (Speed.FASTER, Speed.SLOWER):
        yield findings.placement(candidate=name, baseline=first)


def _clocks_disagree(clocks: Mapping[str, Judgement]) -> bool:
    if "device" not in clocks or "wall" not in clocks:
        return False
    one, other = sorted((clocks["device"], clocks["wall"]), key=lambda j: j.ratio.median)
    factor = _CLOCKS_DIFFER if one.verdict != other.verdict else _CLOCKS_FAR_APART
    return other.ratio.low > factor * one.ratio.high


def _spikes(rounds: Sequence[Round], name: str) -> int:
    usual = median(turns[name].median for turns in rounds)
    return sum(turns[name].mean > _SPIKE * usual for turns in rounds)
