"""One search from start to end: the original, the trials and their proofs, and the last timing."""

import math
import random
import time
from dataclasses import replace
from statistics import fmean, median, stdev

from truelap.core.estimate import Estimate
from truelap.core.log import log, progress
from truelap.core.stats.groups import Difference
from truelap.core.units import plural
from truelap.features.optimization import remedies
from truelap.features.optimization.climbing import CLEAR, Climb, RemedySet, in_order
from truelap.features.optimization.proof.judging import FURTHER_NUDGES, ROUNDING, Ruling, judge
from truelap.features.optimization.proof.sketches import StepSketches
from truelap.features.optimization.remedy import Remedy, Survey
from truelap.features.optimization.result import Advice, RemedyTrial, Retiming
from truelap.features.optimization.trials.orders import (
    CallRaised,
    Measured,
    Order,
    RunTrial,
    TrialFailed,
    TrialRanOut,
)

_PLANNED = 0.96  # of the budget; the rest is for runs that take longer than those before them
_WINDOW = 1 / 100  # of the budget: the steady steps that one trial times
_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.1, 1.0  # seconds
# Pairs of runs in the last timing.
_FEWEST_PAIRS, _PLANNED_PAIRS, _USUAL_PAIRS, _MOST_PAIRS = 2, 3, 5, 12
# Half the interval's width, as a share: below the first the planned pairs will do, and above the
# second the usual ones will not.
_NARROW, _WIDE = 0.03, 0.1
_PATIENCE = 10  # times a trial's expected length, after which it is taken to hang
_LEAST_PATIENCE = 15.0  # seconds; a short run may still have a library to load
_HOPELESS = 3  # times the original's step; a version that is slower is not timed for long
_CACHED = 0.2  # the share of compiling that a run pays again once the compiler's cache is filled
_SMALL, _LARGE = 90, 200  # modules; between them, the guess at compiling grows with their number
_WORTH_A_DIAGNOSIS, _WORTH_REPEATING = 12, 45  # runs of the original that the budget must hold


class Investigation:
    def __init__(self, launch: RunTrial, budget: float, exact: bool, window: float = 0) -> None:
        self._run_trial, self._exact = launch, exact
        self._deadline = time.monotonic() + _PLANNED * budget
        window = window or min(max(_SHORTEST_WINDOW, budget * _WINDOW), _LONGEST_WINDOW)
        self._order = Order(window=window)
        self._run_time = self._stepping = 0.0  # seconds of a run of the original, and of its steps
        self._references: dict[tuple[bool, float], Measured] = {}
        self._measured: dict[RemedySet, Measured] = {}
        self._is_strict = False  # whether each trial also has to pass without dropout
        self.original: Measured | None = None
        self.survey = Survey(is_script=False)
        self.advice: tuple[Advice, ...] = ()
        self.trials: dict[RemedySet, RemedyTrial] = {}
        self.rulings: dict[RemedySet, Ruling] = {}  # the sharp ones, which a winner needs
        self.skipped: dict[str, str] = {}
        self.winner = RemedySet()
        self.retiming: Retiming | None = None
        self.out_of_budget = False

    @property
    def new_values(self) -> bool:
        return self._order.new_values

    def run(self) -> None:
        """Raises TrialFailed if the original itself fails."""
        if not self.measure_original():
            return
        self._diagnose()
        self._steady_the_baseline()
        candidates = in_order(self.applicable(), self.survey.causes)
        while stack := Climb(candidates, self).run():
            if self._passes_sharply(stack):
                self.winner = stack
                if self._retime(stack):
                    break
            self.winner, self._is_strict = RemedySet(), True
        if self.retiming and not self.retiming.is_clear:
            self.winner = RemedySet()

    def settle_for_best_so_far(self) -> None:
        """After Ctrl-C."""
        if not self.winner and self._has_gained():
            self.winner = self._fastest()

    def _fastest(self) -> RemedySet:
        """Of the versions that have passed so far; empty if none has."""
        passed = {stack: trial.speedup or 0 for stack, trial in self.trials.items() if trial.ok}
        return max(passed, key=passed.__getitem__, default=RemedySet())

    def measure_original(self) -> bool:
        progress("running the original")
        for new_values in (True, False):
            self._order = replace(self._order, new_values=new_values)
            try:
                left = self._deadline - time.monotonic()
                original = self._launch(replace(self._order, surveys=True), left)
                break
            except TrialRanOut:
                self.out_of_budget = True
                return False
            except CallRaised:
                if not new_values:
                    raise
        self.original = original
        if original.step is None or original.survey is None:
            return False
        self.survey, self._references[False, 0.0] = original.survey, original
        models = self.survey.model_classes
        self._order = replace(self._order, models=models, tokens=original.tokens)
        if not self.survey.is_script:
            self._order = replace(self._order, most_calls=original.count)
        return True

    def _launch(self, order: Order, timeout: float) -> Measured:
        run = self._run_trial(order, timeout)
        if order.window and not order.remedies:
            self._stepping = run.stepping
        self._run_time = run.overhead + self._stepping
        return run

    def _diagnose(self) -> None:
        if self._deadline - time.monotonic() > _WORTH_A_DIAGNOSIS * self._run_time:
            progress("finding what limits it")
            try:
                order = replace(self._order, checks=False, diagnoses=True)
                found = self._launch(order, self._patience())
                self.survey.causes, self.advice = found.causes, found.advice
            except TrialFailed as failure:
                log("the diagnosis failed, so remedies are tried in their usual order", failure)

    def _steady_the_baseline(self) -> None:
        """Every trial is set against the original's time, so where runs are cheap, take three."""
        assert self.original
        if self._deadline - time.monotonic() > _WORTH_REPEATING * self._run_time:
            order = replace(self._order, checks=False)
            runs = [self.original, *(self._launch(order, self._patience()) for _ in range(2))]
            self.original.step = median(run.step for run in runs if run.step)

    def applicable(self) -> list[Remedy]:
        for name, remedy in remedies.CATALOGUE.items():
            is_inexact = self._exact and remedy.precision
            if reason := remedy.obstacle(self.survey) or (is_inexact and "it lowers the precision"):
                self.skipped[name] = reason
        return [each for name, each in remedies.CATALOGUE.items() if name not in self.skipped]

    def seconds_left(self) -> float:
        """For trials, so without what the best version's proof and last timing will take."""
        kept_back = self._seconds_to_finish(self._fastest(), _PLANNED_PAIRS)
        return self._deadline - time.monotonic() - kept_back

    def _seconds_to_finish(self, stack: RemedySet, pairs: int = _FEWEST_PAIRS) -> float:
        compiling = self.compiling(stack)
        sharp = 3 * self._run_time + compiling if self.survey.has_dropout else 0.0
        return sharp + pairs * (2 * self._run_time + _CACHED * compiling)

    def compiling(self, stack: RemedySet) -> float:
        """The seconds that its remedies compile with an empty cache; a guess until measured."""
        costly = {name for name in stack if remedies.CATALOGUE[name].compiles}
        if not costly or (self.survey.generates and self.survey.device == "cpu"):
            return 0.0
        own = self.original.compiling if self.original else 0.0
        seen = [run.compiling - own for other, run in self._measured.items() if costly <= other]
        guess = max(remedies.CATALOGUE[name].compiles for name in costly)
        guess *= min(max(self.survey.modules, _SMALL), _LARGE) / _SMALL
        return max([0.0, *seen]) if seen else guess

    def seconds_for(self, stack: RemedySet) -> float:
        longer = self._seconds_to_finish(stack) - self._seconds_to_finish(self._fastest())
        return self._seconds_to_try(stack) + max(0.0, longer)

    def _seconds_to_try(self, stack: RemedySet) -> float:
        runs = 1 + ((False, ROUNDING[self._yardstick(stack, False)]) not in self._references)
        is_cached = _compiled_part(stack) in map(_compiled_part, self._measured)
        return runs * self._run_time + self.compiling(stack) * (_CACHED if is_cached else 1)

    def _patience(self, stack: RemedySet = frozenset()) -> float:
        """The seconds after which a run is taken to hang."""
        return max(_LEAST_PATIENCE, _PATIENCE * (self._run_time + self.compiling(stack)))

    def attempt(self, stack: RemedySet) -> float | None:
        if stack not in self.trials:
            # The first gain, and the first compiling, are worth the time of a planned pair.
            most = self._deadline - time.monotonic() - self._seconds_to_finish(stack)
            is_first = not self._has_gained() or (
                self.compiling(stack) and not self._has_compiled()
            )
            if self._seconds_to_try(stack) > (most if is_first else self.seconds_left()):
                self.out_of_budget = True
                return None
            self._try(stack, most)
        passes = self.trials[stack].ok and (not self._is_strict or self._passes_sharply(stack))
        return self.trials[stack].speedup if passes else None

    def _has_gained(self) -> bool:
        return any(trial.ok and (trial.speedup or 0) >= CLEAR for trial in self.trials.values())

    def _has_compiled(self) -> bool:
        return any(map(self.compiling, (s for s, trial in self.trials.items() if trial.ok)))

    def _try(self, stack: RemedySet, spare: float) -> None:
        assert self.original
        assert self.original.step
        names = _names(stack)
        progress(f"trial {len(self.trials) + 1}: {', '.join(names)}")
        try:
            limit = min(spare, self._patience(stack))
            order = replace(self._order, remedies=names, too_slow=_HOPELESS * self.original.step)
            run = self._launch(order, limit)
            if run.step is None:
                raise TrialFailed(f"it had too few steady steps among its {run.count}")
            self._measured[stack] = run
            ruling = self._judge(stack, run, without_dropout=False)
        except TrialFailed as failure:
            self.out_of_budget |= isinstance(failure, TrialRanOut) and limit == spare
            self.trials[stack] = RemedyTrial(names, None, False, failure.reason)
            return
        if not self.survey.has_dropout:
            self.rulings[stack] = ruling
        reason = ruling.fault or self._passed(stack)
        speedup = self.original.step / run.step
        self.trials[stack] = RemedyTrial(names, speedup, not ruling.fault, reason, run.step)

    def _passed(self, stack: RemedySet) -> str:
        if stack not in self.rulings:
            return "within what other dropout masks do"
        return f"within {self._precision(stack).replace('tf', 'TF')}'s rounding"

    def _precision(self, stack: RemedySet) -> str:
        lower = (remedies.CATALOGUE[name].precision for name in sorted(stack))
        return max([self.survey.precision, *filter(None, lower)], key=ROUNDING.__getitem__)

    def _yardstick(self, stack: RemedySet, without_dropout: bool) -> str:
        """The precision to judge by. Other masks hide most rounding, so one serves all of those."""
        is_dull = self.survey.has_dropout and not without_dropout
        return self._precision(
            RemedySet(remedies.CATALOGUE.keys() - self.skipped.keys()) if is_dull else stack
        )

    def _judge(self, stack: RemedySet, run: Measured, without_dropout: bool) -> Ruling:
        """With dropout, masks differ between right versions too, so the yardstick has others."""
        precision = self._yardstick(stack, without_dropout)
        is_dull = self.survey.has_dropout and not without_dropout
        is_lower = any(remedies.CATALOGUE[name].precision for name in stack) and not is_dull
        rounding, lowers_to = ROUNDING[precision], precision if is_lower else None
        nudged, original = (self._reference(without_dropout, size) for size in (rounding, 0.0))
        ruling = judge(original, nudged, run.steps, rounding, lowers_to)
        further = []
        for factor in FURTHER_NUDGES:
            if ruling.may_be_luck:
                further.append(self._reference(without_dropout, factor * rounding))
                ruling = judge(original, nudged, run.steps, rounding, lowers_to, further)
        return ruling

    def _reference(self, without_dropout: bool, nudge: float) -> list[StepSketches]:
        """The first steps of the original, with its weights and inputs nudged by this share."""
        if (without_dropout, nudge) not in self._references:
            progress("measuring how far rounding moves the original")
            order = replace(self._order, window=0.0, nudge=nudge, without_dropout=without_dropout)
            has_masks = self.survey.has_dropout and not without_dropout
            order = replace(order, other_masks=has_masks and bool(nudge))
            try:
                self._references[without_dropout, nudge] = self._launch(order, self._patience())
            except TrialFailed as failure:
                raise TrialFailed(f"the original fails when nudged: {failure.reason}") from None
            self._drop_an_unlike_first_run(self._references[without_dropout, nudge])
        return self._references[without_dropout, nudge].steps

    def _drop_an_unlike_first_run(self, later: Measured) -> None:
        """Libraries draw random numbers as they are imported, which later runs do sooner."""
        first = self._references.get((False, 0.0))
        if first and first is self.original and first.generators != later.generators:
            del self._references[False, 0.0]

    def _passes_sharply(self, stack: RemedySet) -> bool:
        if stack not in self.rulings:
            left = self._deadline - time.monotonic()
            if self._is_strict and left < self._seconds_to_finish(stack):
                self.out_of_budget = True
                return False
            progress(f"checking {', '.join(_names(stack))} without dropout")
            order = replace(self._order, remedies=_names(stack), window=0.0, without_dropout=True)
            try:
                run = self._launch(order, max(left, 2 * self._seconds_to_try(stack)))
                self.rulings[stack] = self._judge(stack, run, without_dropout=True)
            except TrialFailed as failure:
                self.rulings[stack] = Ruling(failure.reason)
            if fault := self.rulings[stack].fault:
                self._fail(stack, f"without dropout, {fault}")
            else:
                self.trials[stack] = replace(self.trials[stack], reason=self._passed(stack))
        return not self.rulings[stack].fault

    def _fail(self, stack: RemedySet, reason: str) -> None:
        self.trials[stack] = replace(self.trials[stack], ok=False, reason=reason)

    def _retime(self, stack: RemedySet) -> bool:
        """Time the winner and the original in pairs of new processes. False if the winner fails.

        The search's own figure would flatter it: it won partly by luck.
        """
        pairs: list[tuple[Measured, Measured]] = []
        order, coin, longest = replace(self._order, checks=False), random.Random(), 0.0
        while self._wants_another(len(pairs), longest):
            progress(
                f"timing the best version against the original, {plural(len(pairs), 'pair')} done"
            )
            began, runs = time.monotonic(), {}
            try:
                for names in coin.sample([(), _names(stack)], 2):
                    limit = self._patience(stack)
                    runs[names] = self._launch(replace(order, remedies=names), limit)
                    if runs[names].step is None:
                        raise TrialFailed("it had too few steady steps")
            except TrialFailed as failure:
                self._fail(stack, f"when timed again, {failure.reason}")
                self.retiming = None
                return False
            pairs.append((runs[()], runs[_names(stack)]))
            longest = max(longest, time.monotonic() - began)
            self.retiming = _summary(pairs) if len(pairs) >= _FEWEST_PAIRS else None
        return True

    def _wants_another(self, pairs: int, seconds: float) -> bool:
        if not self.retiming or pairs < _FEWEST_PAIRS:
            return True
        speedup = self.retiming.speedup
        width = speedup.high / speedup.median - 1
        most = _MOST_PAIRS if width > _WIDE else _USUAL_PAIRS if width > _NARROW else _PLANNED_PAIRS
        has_time = time.monotonic() + seconds < self._deadline
        self.out_of_budget |= pairs < most and not has_time and not self.retiming.is_clear
        return pairs < most and has_time


def _names(stack: RemedySet) -> tuple[str, ...]:
    return tuple(remedy.name for remedy in remedies.named(stack))


def _compiled_part(stack: RemedySet) -> RemedySet:
    """The remedies that can change what is compiled."""
    return RemedySet(
        each.name
        for each in remedies.named(stack)
        if each.compiles or each.is_flag or (each.wrap and "graph" not in each.slots)
    )


def _summary(pairs: list[tuple[Measured, Measured]]) -> Retiming:
    before, after = ([run.step or 0.0 for run in side] for side in zip(*pairs, strict=True))
    ratios = [old / new for old, new in zip(before, after, strict=True)]
    memory = (side[-1].memory for side in zip(*pairs, strict=True))
    return Retiming(
        geometric_estimate(ratios), geometric_estimate(before), geometric_estimate(after), *memory
    )


def geometric_estimate(samples: list[float]) -> Estimate:
    """The geometric mean, as the estimate of the median, with Student's 95% interval."""
    logs = list(map(math.log, samples))
    error = stdev(logs) / math.sqrt(len(logs))
    centre, margin = fmean(logs), Difference(0.0, error, len(logs) - 1).margin(0.05)
    low, middle, high = (math.exp(centre + shift) for shift in (-margin, 0, margin))
    return Estimate(middle, fmean(samples), low, high, tuple(samples))
