"""How far rounding alone moves a gradient, which no fixed tolerance can say.

A deep network amplifies a change in the last digit a thousandfold or more. So the baseline is
called again with its inputs and parameters nudged, and a gradient may move as far as its own did.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from truelap.features.correctness.analysis import Match, tolerance_needed
from truelap.features.correctness.relative_error import magnitudes
from truelap.features.correctness.trials import GRADIENT, UPDATE
from truelap.introspect.outputs import Outputs
from truelap.results.findings import FOR_ONE_ELEMENT

_NUDGES = 3  # calls; whether a ReLU flips is a matter of luck in any one of them
_NUDGE = 0.5  # the most that an input is moved, as a share of the tolerance
_MARGIN = 3  # times the baseline's own error that is allowed
_TOO_WIDE = 0.05  # a wider limit for the mean error would let real faults pass


def is_learned(name: str) -> bool:
    return name.startswith((GRADIENT, UPDATE))


def allow_for(
    found: Match,
    names: set[str],
    against_itself: Callable[[float, int], Match],
    learned: tuple[Outputs, Outputs],
) -> None:
    """Judge the failing outputs among `names` again, by the baseline's own error when nudged."""
    failing = {
        name: part
        for name, part in found.failing.items()
        if name in names and part.tolerance and math.isfinite(tolerance_needed(part))
    }
    if not failing:
        return
    tolerance = min(part.tolerance or 0 for part in failing.values())
    nudged = [against_itself(_NUDGE * tolerance, seed) for seed in range(_NUDGES)]
    sizes = [{n: magnitudes(o.values)[0] for n, o in side.items() if o.numeric} for side in learned]
    for name, part in failing.items():
        own = [each.parts[name] for each in nudged if name in each.parts]
        mean = _MARGIN * max((each.relative_error or 0 for each in own), default=0)
        largest = _MARGIN * max((each.largest_error or 0 for each in own), default=0)
        mean = max(mean, part.tolerance or 0)
        within = (part.relative_error or 0) <= mean
        within &= (part.largest_error or 0) <= max(largest, FOR_ONE_ELEMENT * mean)
        too_wide = mean > max(_TOO_WIDE, FOR_ONE_ELEMENT * tolerance)
        if too_wide and _is_zero_but_for_rounding(name, sizes, tolerance):
            del found.parts[name]
        elif too_wide and within:
            found.leave_out(name, "is too sensitive to rounding to be compared")
        else:
            found.parts[name] = replace(part, ok=within, tolerance=mean)


def _is_zero_but_for_rounding(name: str, sizes: list[dict[str, float]], tolerance: float) -> bool:
    """True of the gradient of a bias before a normalisation, say, beside the other gradients."""
    kind = GRADIENT if name.startswith(GRADIENT) else UPDATE
    others = [size for other, size in sizes[0].items() if other.startswith(kind) and other != name]
    limit = FOR_ONE_ELEMENT * tolerance * max(others, default=0)
    return all(side.get(name, math.inf) <= limit for side in sizes)
