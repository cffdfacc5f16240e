"""Whether a version does what the baseline does: on the given values, and on new ones."""

import math
from dataclasses import dataclass, field, replace

from truelap.core.errors import first_line
from truelap.core.log import log, tolerating
from truelap.features.correctness import precision, sensitivity
from truelap.features.correctness.analysis import (
    TOLERANCES,
    Match,
    has_finite_values,
    tolerance_needed,
)
from truelap.features.correctness.matching import (
    Limits,
    count_not_finite,
    everything,
    match_calls,
    results_differ,
    share_their_result,
    with_zeros,
)
from truelap.features.correctness.new_values import FORCED, GIVEN, HALVED, ROTATED, TWICE, Refill
from truelap.features.correctness.result import Agreement
from truelap.features.correctness.trials import UPDATE, Observed, Trials

_MOST_PROBED = 8  # inputs that are changed one at a time
_MARGIN = 1.5  # of a suggested tolerance over the error seen, which varies from run to run


@dataclass
class Assessment:
    worst: Agreement = field(default_factory=lambda: Agreement(ok=True))
    change: Refill = GIVEN  # on which `worst` was found
    unchecked: dict[str, str] = field(default_factory=dict)  # why each part was not compared
    compared: list[str] = field(default_factory=list)  # the outputs that were
    stale: str | None = None  # the version whose result stayed the same, when the other's changed
    followed: bool = False  # whether the baseline's result was seen to depend on the new values
    needed: dict[str, float] = field(default_factory=dict)  # the least tolerance, by output
    seconds: dict[Refill, float] = field(default_factory=dict)  # of the calls on new values
    precision: str | None = None  # a lower precision whose rounding explains the difference
    accepted_by: float | None = None  # a tolerance that would then accept it


class Checker:
    """Judges versions against the baseline, whose results it keeps for the next version."""

    def __init__(self, trials: Trials, changes: tuple[Refill, ...] = (HALVED, ROTATED)) -> None:
        self.trials, self.changes = trials, changes
        self.baseline = trials.baseline
        self.known: dict[tuple[Refill, frozenset[str]], Observed | None] = {}

    def expected(self, change: Refill, inputs: set[str]) -> Observed | None:
        """What the baseline does. None if it refuses the new values, or they overflow."""
        if (key := (change, frozenset(inputs))) not in self.known:
            self.known[key] = self._call_baseline(change, inputs)
        return self.known[key]

    def _call_baseline(self, change: Refill, inputs: set[str]) -> Observed | None:
        if change == GIVEN:
            return self.trials.call(self.baseline, change, inputs)
        given = self.expected(GIVEN, inputs)
        assert given
        with tolerating(f"the baseline's call with {change.describe()}"):
            seen = self.trials.call(self.baseline, change, inputs, given.arrays)
            if count_not_finite(seen) <= count_not_finite(given):
                return seen
        return None

    def judge(self, name: str, limits: Limits, kernels: dict[str, set[str]]) -> Assessment:
        """`kernels` has the precisions that the names of each version's kernels show."""
        first = kernels.get(self.baseline, set()) & {"TF32"}
        limits = replace(limits, least=max([limits.least, *map(TOLERANCES.__getitem__, first)]))
        outcome = self.outcome(name, limits)
        if outcome.worst.ok or not math.isfinite(tolerance_needed(outcome.worst)):
            return outcome
        first, own = (
            self._precisions(who) | kernels.get(who, set()) for who in (self.baseline, name)
        )
        coarsest = max(map(TOLERANCES.__getitem__, first), default=0.0)
        if limits.tolerance is None and coarsest > (outcome.worst.tolerance or math.inf):
            outcome = self.outcome(name, limits := replace(limits, least=coarsest))
        lowest = max(sorted(own - first), key=TOLERANCES.__getitem__, default=None)
        if outcome.worst.ok or not lowest or TOLERANCES[lowest] <= max(coarsest, limits.least):
            return outcome
        rounding = max(TOLERANCES[lowest], limits.tolerance or 0)
        lenient = self.outcome(name, Limits(least=rounding, by_own_type=True, amplified=True))
        if not lenient.worst.ok:
            return lenient
        accepted_by = _tolerance_for(lenient.needed, rounding)
        return replace(lenient, worst=outcome.worst, precision=lowest, accepted_by=accepted_by)

    def outcome(self, name: str, limits: Limits) -> Assessment:
        """Compare on the given values and then on new ones, up to the first difference."""
        outcome = Assessment()
        given = self._compare(name, GIVEN, limits, outcome)
        assert given  # an exception on the given values is not caught
        inputs, surely_read = self.trials.inputs(name)
        expected = self.expected(GIVEN, inputs) or given
        if outcome.worst.ok and share_their_result(expected, given):
            why = f"is the very array that {self.baseline} returns, so make it an argument"
            return replace(outcome, unchecked={"the result": why}, compared=[])
        if not outcome.worst.ok or (outcome.unchecked and not outcome.compared):
            return outcome
        for change in self._changes(expected, given, inputs):
            if change == FORCED and outcome.followed:
                continue
            earlier = replace(
                outcome, compared=[*outcome.compared], unchecked={**outcome.unchecked}
            )
            actual = self._compare(name, change, limits, outcome)
            wanted = self.expected(change, inputs)
            follows = bool(wanted and results_differ(wanted, expected))
            outcome.followed |= follows and change != TWICE
            if (
                not outcome.worst.ok
                and actual
                and change != TWICE
                and follows != results_differ(actual, given)
            ):
                outcome.stale = name if follows else self.baseline
            if change.forced and outcome.stale != name:  # these values may be out of its domain
                outcome = replace(earlier, followed=outcome.followed, seconds=outcome.seconds)
            if outcome.worst.ok:
                continue
            if change == TWICE:
                break
            shared = self._read_by_both(name, expected, given, inputs) if surely_read else set()
            if shared is None:
                break
            if shared:
                self.trials.narrowed[name] = shared
                return self.outcome(name, limits)
            why = f"were not tried, as {name} and {self.baseline} read different arrays"
            return replace(earlier, unchecked=earlier.unchecked | {"new values": why})
        for argument in self.trials.left_as_given() if self.changes else ():
            outcome.unchecked[argument] = "can get no new values"
        if inputs and self.changes and not any(self.expected(c, inputs) for c in self.changes):
            outcome.unchecked["new values"] = f"were not tried, as {self.baseline} refuses them"
        return outcome

    def _changes(self, expected: Observed, given: Observed, inputs: set[str]) -> list[Refill]:
        """The changes to try. A buffer that already holds the answer would change along with
        the inputs and stay right, so where there may be one, each input is also changed alone.
        """
        unwritten = expected.returned_inputs - expected.written.keys()
        may_hold_answer = unwritten or not (expected.returned or expected.learned)
        alone = sorted(inputs)[:_MOST_PROBED] if may_hold_answer and len(inputs) > 1 else []
        singly = [replace(HALVED, shift=1, only=name) for name in alone]
        # Rotating leaves many integers as good as they were: sorted ones, or those only counted.
        singly += [
            replace(FORCED, only=n) for n in self.trials.whole_numbers(inputs)[:_MOST_PROBED]
        ]
        # Momentum, or a missing `zero_grad`, shows only in a second step.
        updates = any(name.startswith(UPDATE) for name in expected.learned)
        accumulates = (
            expected.written.keys() - expected.buffers
            and expected.written.keys() == given.written.keys()
        )
        twice = [TWICE] if updates or accumulates else []
        return (
            [*twice, *([*self.changes, *singly, FORCED] if inputs else [])] if self.changes else []
        )

    def _compare(
        self, name: str, change: Refill, limits: Limits, outcome: Assessment
    ) -> Observed | None:
        """Add to `outcome` how the two versions agree under one change."""
        inputs, _ = self.trials.inputs(name)
        if not (expected := self.expected(change, inputs)):
            return None
        try:
            actual = self.trials.call(name, change, inputs, expected.arrays)
        except Exception as error:
            if change == GIVEN:
                raise
            log(f"{name} failed with {change.describe()}", error)
            outcome.unchecked["new values"] = f"make {name} raise {first_line(error)}"
            return None
        limits = replace(limits, least=max(limits.least, expected.least))
        if limits.by_own_type:
            limits = replace(limits, least=max(limits.least, actual.least))
        found = match_calls(expected, actual, limits)
        if found.failing:
            self._excuse(found, (expected, actual), change, inputs, limits)
        if not has_finite_values(everything(expected)) and not found.failing and change == GIVEN:
            found = Match(unchecked=dict.fromkeys(found.parts, "has no finite value"))
        for output, part in found.parts.items():
            outcome.needed[output] = max(outcome.needed.get(output, 0), tolerance_needed(part))
        outcome.compared += [output for output in found.parts if output not in outcome.compared]
        outcome.unchecked |= found.unchecked
        outcome.seconds |= {} if change == TWICE else {change: actual.seconds}
        if change == GIVEN or found.failing:
            outcome.worst, outcome.change = found.worst, change
        return actual

    def _excuse(
        self,
        found: Match,
        seen: tuple[Observed, Observed],
        change: Refill,
        inputs: set[str],
        limits: Limits,
    ) -> None:
        """Take out the differences that the baseline also shows against itself."""
        expected, actual = seen

        def against_itself(nudge: float, seed: int) -> Match:
            with tolerating("calling the baseline again"):
                again = self.trials.call(
                    self.baseline, replace(change, nudge=nudge, seed=seed), inputs
                )
                return match_calls(expected, again, limits)
            return Match()

        varying = against_itself(0.0, 1).failing.keys() - expected.learned.keys()
        for output in varying & found.failing.keys():
            found.leave_out(output, f"is something else each time that {self.baseline} is called")
        learned = (
            with_zeros(expected.learned, actual.learned),
            with_zeros(actual.learned, expected.learned),
        )
        sensitive = found.failing.keys() if limits.amplified else learned[0].keys()
        sensitivity.allow_for(found, set(sensitive), against_itself, learned)

    def _read_by_both(
        self, name: str, expected: Observed, given: Observed, inputs: set[str]
    ) -> set[str] | None:
        """The inputs that both versions read, if this one also reads one that the baseline ignores.

        That may be a prepared copy of another input, which new values would contradict.
        """
        read: dict[str, set[str]] = {self.baseline: set(), name: set()}
        for only in sorted(inputs) if 1 < len(inputs) <= _MOST_PROBED else ():
            for who, before in ((self.baseline, expected), (name, given)):
                with tolerating(f"the call with new values in {only}"):
                    seen = self.trials.call(who, replace(HALVED, shift=1, only=only), inputs)
                    if results_differ(seen, before):
                        read[who].add(only)
        outputs = given.returned_inputs | expected.returned_inputs | expected.written.keys()
        has_own = read[name] - read[self.baseline] - outputs
        return read[name] & read[self.baseline] if has_own else None

    def _precisions(self, name: str) -> set[str]:
        found: set[str] = set()
        inputs, _ = self.trials.inputs(name)
        with tolerating(f"finding the precision of {name}"):
            found |= precision.in_triton_kernels(self.trials.versions[name].workload.fn)
            seen = self.trials.call(name, GIVEN, inputs)
            found |= precision.shown_by(everything(seen))
            self.trials.call(name, GIVEN, inputs, around=lambda: precision.noting_operators(found))
        return found


def _tolerance_for(needed: dict[str, float], rounding: float) -> float:
    """A round tolerance that accepts these errors. Gradients may then amplify it."""
    returned = [error for name, error in needed.items() if not sensitivity.is_learned(name)]
    least = max(_MARGIN * max(returned, default=0), min(_MARGIN * max(needed.values()), rounding))
    power = 10 ** math.floor(math.log10(least))
    return float(f"{next(n for n in (1, 2, 5, 10) if n * power >= least) * power:.0e}")
