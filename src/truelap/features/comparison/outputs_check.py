"""Whether the candidates of a comparison do the same. It is checked after they were timed."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from truelap.core.errors import Unavailable
from truelap.core.log import tolerating
from truelap.features.comparison.result import OutputsCheck
from truelap.features.correctness import precision, replay
from truelap.features.correctness.check import Assessment, Checker
from truelap.features.correctness.matching import Limits
from truelap.features.correctness.new_values import GIVEN, HALVED, ROTATED, TWICE, Refill
from truelap.features.correctness.program_state import ProgramState
from truelap.features.correctness.trials import UPDATE, Observed, Trials, Version
from truelap.features.correctness.wording import difference_of, lower_precision_in, parts_left_out
from truelap.features.timing.result import Timing
from truelap.measure.rounds import naming_errors
from truelap.measure.workload import Workload
from truelap.results import findings
from truelap.results.findings import Finding


@dataclass(frozen=True)
class Checked:
    outcome: OutputsCheck = OutputsCheck.NOT_CHECKED
    detail: str = ""
    findings: tuple[Finding, ...] = ()

    def about(self, name: str) -> dict[str, Finding]:
        """One candidate's findings, by their codes."""
        return {f.code: f for f in self.findings if f.evidence["candidate"] == name}


def check_outputs(
    workloads: dict[str, Workload],
    timings: dict[str, Timing],
    timed: dict[str, float],
    state: ProgramState,
    tolerance: float | None,
    new_values: bool,
) -> Checked:
    """Judge each candidate against the first. `timed` has the seconds that their calls took."""
    versions = {name: Version(workload) for name, workload in workloads.items()}
    if not (team := next(iter(workloads.values())).team):
        return _judge(_NamingErrors(versions, state), timings, timed, tolerance, new_values)
    trials = _InStep(versions, state, new_values)
    by_rank = team.gather(_judge(trials, timings, timed, tolerance, new_values))
    worst_first = [*reversed(OutputsCheck)]
    found = {(f.code, f.evidence["candidate"]): f for own in by_rank for f in own.findings}
    differing = (own for own in by_rank if own.outcome == OutputsCheck.DIFFER)
    worst = next(differing, None) or min(by_rank, key=lambda own: worst_first.index(own.outcome))
    return Checked(worst.outcome, worst.detail, tuple(found.values()))


class _NamingErrors(Trials):
    def call(self, name: str, change: Refill, *args: Any, **options: Any) -> Observed:
        if change != GIVEN:
            return super().call(name, change, *args, **options)
        with naming_errors(name):
            return super().call(name, change, *args, **options)


class _InStep(_NamingErrors):
    """Makes a fixed set of calls up front and no others, as all ranks must call alike."""

    def __init__(self, versions: dict[str, Version], state: ProgramState, new_values: bool) -> None:
        super().__init__(versions, state)
        self._made: dict[tuple[str, Refill], Observed] = {}
        for change in (GIVEN, Refill(seed=1), *((HALVED, ROTATED) if new_values else ())):
            for name in versions:
                inputs = set.intersection(*(self.inputs(other)[0] for other in versions))
                self._made[name, change] = super().call(name, change, inputs)

    def call(self, name: str, change: Refill, *args: Any, **options: Any) -> Observed:
        if (name, change) not in self._made or "around" in options:
            raise Unavailable("a rank cannot make a call by itself")
        return self._made[name, change]


def _judge(
    trials: Trials,
    timings: dict[str, Timing],
    timed: dict[str, float],
    tolerance: float | None,
    new_values: bool,
) -> Checked:
    first, *others = timings
    kernels = {
        name: precision.named_by_kernels(kernel.full_name for kernel in timing.kernels)
        for name, timing in timings.items()
    }
    check = Checker(trials, (HALVED, ROTATED) if new_values else ())
    found, outcomes = list[Finding](), []
    for name in others:
        outcomes.append(outcome := check.judge(name, Limits(tolerance), kernels))
        outcome.unchecked |= dict.fromkeys(trials.state.streams, "is a stream, which calls use up")
        trains = any(output.startswith(UPDATE) for output in outcome.compared)
        if trains and new_values and isinstance(trials, _InStep):
            why = "is not tried on several ranks, so compare momentum and schedules in one process"
            outcome.unchecked["a second training step"] = why
        replayed = _replay(trials, name, outcome, timings, timed) if new_values else None
        found += [replayed] if replayed else []
        if rounding := lower_precision_in(outcome, name, first):
            found.append(rounding)
        elif not outcome.worst.ok:
            found.append(_difference(name, first, outcome))
        if outcome.unchecked and (outcome.worst.ok or outcome.precision):
            parts = parts_left_out(outcome.unchecked)
            found.append(findings.partly_checked(candidate=name, parts=parts))
    verdict, detail = _summary(found, outcomes)
    return Checked(verdict, detail or ("" if new_values else "on the given values"), tuple(found))


def _summary(found: list[Finding], outcomes: list[Assessment]) -> tuple[OutputsCheck, str]:
    if findings.outputs_differ.among(found):
        return OutputsCheck.DIFFER, ""
    if findings.lower_precision.among(found):
        return OutputsCheck.DIFFER, "by the rounding of a lower precision"
    if replayed := findings.cached_result.among(found):
        return OutputsCheck.NOT_CHECKED, f"{replayed.evidence['candidate']} replays a stored result"
    for outcome in outcomes:
        if not outcome.compared:
            nothing = ["the calls return nothing that can be compared"]
            return OutputsCheck.NOT_CHECKED, (parts_left_out(outcome.unchecked) or nothing)[0]
    partly = findings.partly_checked.among(found)
    return OutputsCheck.PARTLY_CHECKED if partly else OutputsCheck.AGREE, ""


def _replay(
    trials: Trials,
    name: str,
    outcome: Assessment,
    timings: dict[str, Timing],
    timed: dict[str, float],
) -> Finding | None:
    """Evidence that a candidate's timed calls skipped work which the baseline's did."""
    first = trials.baseline
    if outcome.stale == name:
        return findings.cached_result(sign="stale", candidate=name)
    if not outcome.worst.ok and not outcome.precision:
        return None
    own, firsts = (findings.cached_result.among(timings[who].findings) for who in (name, first))
    if own and not firsts and own.evidence["sign"] != "rate":  # `flops` may just be wrong
        return findings.cached_result(**own.evidence, candidate=name)
    with tolerating(f"looking for a replayed result in {name}"):
        if slow := replay.slow_on_new_values(trials, name, outcome, timed):
            return findings.cached_result(
                sign="new values", candidate=name, slow_call=slow, time=timed[name]
            )
        is_stored = partial(replay.returns_stored_array, trials)
        if not outcome.followed and is_stored(name) and not is_stored(first):
            return findings.cached_result(sign="stored", candidate=name)
    return None


def _difference(name: str, first: str, outcome: Assessment) -> Finding:
    worst = outcome.worst
    return findings.outputs_differ(
        candidate=name,
        baseline=first,
        difference=difference_of(outcome, first),
        error=worst.relative_error,
        tolerance=None if worst.tolerance is None else float(worst.tolerance),
        largest_error=None if worst.nan_mismatches else worst.largest_error,
        on_new_values=outcome.change not in (GIVEN, TWICE),
    )
