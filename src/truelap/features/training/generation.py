"""How fast a watched program generates tokens."""

from collections.abc import Sequence

from truelap.features.training.result import Generation
from truelap.features.training.steady import count, mean_of, total_time
from truelap.watching import journal
from truelap.watching.journal import ProcessFacts, StepSums

_FEWEST_TOKENS = 3  # after the first, for each prompt; lengths can also rise by one by chance
_COLD_TOKENS = 2  # the first of a run, which compile or load kernels


def generation_of(rows: Sequence[StepSums], facts: ProcessFacts) -> Generation | None:
    first, later, traced = (
        [row for row in rows if row.kind == journal.TOKEN and row.label == label]
        for label in (journal.FIRST_TOKEN, journal.NEXT_TOKEN, journal.TRACED)
    )
    prompts, tokens = count(first), count(later) + count(traced)
    if not prompts or tokens < _FEWEST_TOKENS * prompts:
        return None
    warm = later if traced else later[_COLD_TOKENS:]
    if not (per_token := _mean(timed := warm or later or traced)):
        return None
    rate = facts.bytes_for_a_token / per_token if facts.bytes_for_a_token else None
    share = rate / facts.bandwidth if rate and facts.bandwidth else None
    is_possible = not share or share <= 1  # a mixture of experts reads only some of its weights
    return Generation(
        prompts=prompts,
        tokens=tokens + 2 * prompts,
        first_token=_mean(first[1:] or first),
        per_token=per_token,
        tokens_per_second=mean_of(timed, journal.SAMPLES) / per_token,
        bytes_per_second=rate if is_possible else None,
        bandwidth_share=share if is_possible else None,
    )


def _mean(rows: Sequence[StepSums]) -> float:
    return total_time(rows) / count(rows)
