"""Reading a plan, which is a saved result of `optimize`. It names remedies, and holds no code
that is ever run.
"""

from collections.abc import Sequence

from truelap.features.optimization import remedies
from truelap.features.optimization.result import Optimization
from truelap.results.base import Result


def plan_among(results: Sequence[Result], source: str) -> Optimization:
    plans = [result for result in results if isinstance(result, Optimization)]
    if not plans:
        raise ValueError(f"{source} holds no plan; make one with `truelap optimize -o {source}`")
    if len(plans) > 1:
        raise ValueError(f"{source} holds {len(plans)} plans, and only one can be applied")
    require_for_a_process(plans[0].remedies)
    return plans[0]


def require_for_a_process(names: Sequence[str]) -> None:
    if whole := [remedy.name for remedy in remedies.named(names) if remedy.wraps_step]:
        raise ValueError(
            f"{whole[0]} wraps one callable, so it cannot be applied to a whole script"
        )
