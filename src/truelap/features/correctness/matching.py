"""Setting all that one call did against all that another did."""

from dataclasses import dataclass

from truelap.backends import arrays
from truelap.backends.array_values import library_of
from truelap.features.correctness.analysis import Match, match, tolerance_of
from truelap.features.correctness.trials import Observed
from truelap.introspect.outputs import Output, Outputs


@dataclass(frozen=True)
class Limits:
    """The mean relative error that is allowed in an output."""

    tolerance: float | None = None  # the user's, which replaces all the rest
    least: float = 0.0
    by_own_type: bool = False  # whether a result of a narrower type is held to that type's limit
    amplified: bool = False  # whether a returned value may amplify rounding, as a gradient may

    def of(self, expected: Output, actual: Output) -> float:
        if self.tolerance is not None:
            return self.tolerance
        wanted, got = (tolerance_of([side.dtype]) for side in (expected, actual))
        own = max(wanted, got) if self.by_own_type or not wanted else wanted
        return own and max(own, self.least)


def everything(seen: Observed) -> Outputs:
    return seen.returned | seen.learned | seen.written


def match_calls(expected: Observed, actual: Observed, limits: Limits) -> Match:
    found = match(expected.returned, actual.returned, limits.of)
    wanted, got = dict(expected.learned), dict(actual.learned)
    if wanted.keys() - got.keys() and got.keys() - wanted.keys():  # as with fused weights
        for name in wanted.keys() ^ got.keys():
            found.unchecked[name] = "has no counterpart in the other version"
            wanted.pop(name, None), got.pop(name, None)
    parts = [match(with_zeros(wanted, got), with_zeros(got, wanted), limits.of)]
    # Beside a result, writing to an input may be only a way to save memory.
    is_result = not (expected.returned or actual.returned)
    for name in {
        n for s in (expected, actual) for n in s.written if is_result or n not in s.returned_inputs
    }:
        if name in expected.before and name in actual.before:
            one, other = ({name: s.written.get(name, s.before[name])} for s in (expected, actual))
            parts.append(written := match(one, other, limits.of))
            if written.failing and (not is_result or name in expected.buffers | actual.buffers):
                written.leave_out(name, "is left with other values, which may or may not matter")
    for part in parts:
        found.parts |= part.parts
        found.unchecked |= part.unchecked
    return found


def with_zeros(own: Outputs, other: Outputs) -> Outputs:
    """`own` with zeros for the gradients and updates that only `other` has."""
    lacking = {name: output for name, output in other.items() if name not in own and output.numeric}
    zeros = {
        n: o._replace(values=library_of(o.values).zeros_like(o.values)) for n, o in lacking.items()
    }
    return own | zeros


def results_differ(one: Observed, other: Observed) -> bool:
    """Whether two calls of one version have results that differ by more than rounding."""
    limits = Limits(least=one.least)
    return bool(match(everything(one), everything(other), limits.of).failing)


def count_not_finite(seen: Observed) -> int:
    values = (output.values for output in everything(seen).values() if output.numeric)
    return sum(not library_of(each).isfinite(each).all() for each in values)


def share_their_result(expected: Observed, actual: Observed) -> bool:
    """Whether both versions return one array that is no input, so nothing shows who wrote it."""
    one, other = (set(map(arrays.address, seen.arrays)) for seen in (expected, actual))
    return bool(one) and one <= other and not expected.returned_inputs
