"""The outcome of a check in words, which `compare` and `verify` share."""

from collections import defaultdict

from truelap.features.correctness.check import Assessment
from truelap.features.correctness.new_values import GIVEN


def difference_of(outcome: Assessment, baseline: str) -> str:
    """Where two versions differ, and on which values."""
    text = outcome.worst.problem or outcome.worst.worst or ""
    if outcome.change != GIVEN:
        text = f"after timing, with {outcome.change.describe()}, {text}"
    is_baselines = outcome.stale == baseline
    return text + (f" (but the result of {baseline} ignored the change)" if is_baselines else "")


def parts_left_out(outcome: Assessment) -> list[str]:
    """A clause for each reason why something was not compared."""
    by_reason = defaultdict(list)
    for name, why in outcome.unchecked.items():
        by_reason[why].append(name)
    return [
        f"{name} {why}" + (f", and the same goes for {len(more):,} more" if more else "")
        for why, (name, *more) in by_reason.items()
    ]
