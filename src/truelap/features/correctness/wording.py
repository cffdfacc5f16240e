"""The outcome of a check in words, which `compare` and `verify` share."""

from collections import defaultdict
from collections.abc import Mapping

from truelap.features.correctness.check import Assessment
from truelap.features.correctness.new_values import GIVEN
from truelap.results import findings
from truelap.results.findings import Finding


def difference_of(outcome: Assessment, baseline: str) -> str:
    """Where two versions differ, and on which values."""
    text = outcome.worst.problem or outcome.worst.worst or ""
    if outcome.change != GIVEN:
        text = f"after timing, with {outcome.change.describe()}, {text}"
    is_baselines = outcome.stale == baseline
    return text + (f" (but the result of {baseline} ignored the change)" if is_baselines else "")


def lower_precision_in(outcome: Assessment, candidate: str, baseline: str) -> Finding | None:
    """The finding, if the versions differ only by the rounding of a lower precision."""
    if not (outcome.precision and outcome.accepted_by):
        return None
    return findings.lower_precision(
        candidate=candidate,
        baseline=baseline,
        precision=outcome.precision,
        error=outcome.worst.relative_error or 0.0,
        tolerance=outcome.accepted_by,
    )


def parts_left_out(unchecked: Mapping[str, str]) -> list[str]:
    """A clause for each reason why something was not compared."""
    by_reason = defaultdict(list)
    for name, why in unchecked.items():
        by_reason[why].append(name)
    return [
        f"{name} {why}" + (f", and the same goes for {len(more):,} more" if more else "")
        for why, (name, *more) in by_reason.items()
    ]
