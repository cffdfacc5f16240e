"""What `verify` does on one device: check the result, time it, and check again."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.backends.pytorch import gradients
from truelap.core.errors import first_line
from truelap.core.log import log, tolerating
from truelap.features.correctness import backward
from truelap.features.correctness.analysis import TOLERANCES, has_finite_values, match
from truelap.features.correctness.check import Assessment, Checker
from truelap.features.correctness.matching import Limits
from truelap.features.correctness.new_values import GIVEN
from truelap.features.correctness.replay import sign_of_replay
from truelap.features.correctness.result import Agreement, Cause, DeviceRow
from truelap.features.correctness.subject import Subject, wall_time
from truelap.features.correctness.trials import GRADIENT, Trials, Version, state_of
from truelap.features.correctness.wording import lower_precision_in, parts_left_out
from truelap.introspect.objects import arrays_in
from truelap.introspect.outputs import UNKNOWN, Outputs, outputs_of
from truelap.results import findings
from truelap.results.findings import Finding

_REFERENCE, _FUNCTION = "the reference", "the function"  # the names of the two versions


class NothingToCompare(ValueError):
    def __init__(self) -> None:
        super().__init__("the reference returns nothing that can be compared, such as an array")


@dataclass(frozen=True)
class Reference:
    expected: Outputs
    method: str  # in words
    subject: Subject | None  # what computed it; None for a result that was given
    is_own: bool = False  # whether it is only the function's own result, with no more precision


@dataclass
class DeviceCheck:
    name: str
    subject: Subject
    reference: Reference
    device: str
    limits: Limits
    findings: list[Finding] = field(default_factory=list)
    backward: str | None = None  # which gradients were compared, or why none were
    _unchecked: dict[str, str] = field(default_factory=dict)

    def run(self, budget: float) -> DeviceRow:
        try:
            row = self._checked(budget)
        except NothingToCompare:
            raise
        except Exception as error:
            log(f"the function failed on {self.device}", error)
            problem = f"it raises {first_line(error)}"
            return DeviceRow(device=self.device, ok=False, problem=problem, raised=True)
        if self._unchecked and row.ok:
            parts = parts_left_out(self._unchecked)
            self.findings.append(findings.partly_checked(candidate=self.name, parts=parts))
        return row

    def _checked(self, budget: float) -> DeviceRow:
        row, versions = self._on_fresh_copies(), self._versions()
        trials = Trials(versions, state_of(versions))
        try:
            row = self._timed(row, versions[_FUNCTION], budget)
            if row.cause == Cause.RANDOM or row.problem:
                return row
            row, outcome = self._judged(row, Checker(trials))
            if row.ok and (sign := self._sign_of_replay(trials, outcome)):
                self.findings.append(findings.cached_result(sign=sign))
                return replace(row, ok=False, cause=Cause.CACHED)
        finally:
            trials.state.restore_unless_faulted()  # for arrays that lay too deep to be copied
        comparable = [o for o in self.reference.expected.values() if o.dtype != UNKNOWN]
        if not (comparable or (self.reference.subject and outcome.compared)):
            raise NothingToCompare
        learned = [name for name in outcome.compared if name.startswith(GRADIENT)]
        if learned and not self.reference.subject:
            self._unchecked |= dict.fromkeys(learned, "is not in the given result")
        elif learned:
            self.backward = _agreeing(learned) if row.ok else None
        elif row.ok and self.reference.subject:
            return self._with_backward(row)
        return row

    def _on_fresh_copies(self) -> DeviceRow:
        expected, limits = self.reference.expected, self.limits

        def outputs() -> Outputs:
            return outputs_of(self.subject.result_on(self.device))

        def right_without_tf32() -> bool:
            with tolerating("the call without TF32"), arrays.without_tf32():
                return match(expected, outputs(), limits.of).worst.ok
            return False

        actual = outputs()
        matched, cause = match(expected, actual, limits.of), None
        found, self._unchecked = matched.worst, matched.unchecked
        if found.ok and matched.parts and not has_finite_values(expected):
            found = replace(found, ok=False, problem="both results are all NaN or infinite")
        if not found.ok and not found.problem:
            if not match(actual, outputs(), limits.of).worst.ok:
                cause = Cause.RANDOM
            elif self.device != "cpu" and right_without_tf32():
                cause, found = Cause.TF32, match(expected, actual, self._allow_tf32().of).worst
        return DeviceRow(device=self.device, cause=cause, **vars(found))

    def _allow_tf32(self) -> Limits:
        self.limits = replace(self.limits, least=max(self.limits.least, TOLERANCES["TF32"]))
        return self.limits

    def _versions(self) -> dict[str, Version]:
        """A given result says nothing about new values: the function on copies stands in for it."""
        if own := self.reference.subject:
            first = own.version_on("cpu", wide=True, gets_copies=own.fn is self.subject.fn)
        else:
            first = self.subject.version_on(self.device, gets_copies=True)
        return {_REFERENCE: first, _FUNCTION: self.subject.version_on(self.device)}

    def _timed(self, row: DeviceRow, version: Version, budget: float) -> DeviceRow:
        subject, device, resident = self.subject, self.device, None
        call: Callable[[], object] = partial(version.workload.fn, *version.workload.args)
        with subject.computing_on(device):
            if device == "cpu":
                time = wall_time(call, device, budget)
                return replace(row, host_time=time, resident_time=time)
            # A function that picks its own GPU may take nothing but host data.
            with tolerating("the call on resident data") if subject.device_arg else nullcontext():
                call = subject.on(device, resident=True) if subject.device_arg else call
                resident = wall_time(call, device, budget)
            host = wall_time(subject.from_host(device), device, budget)
        return replace(row, host_time=host, resident_time=resident)

    def _judged(self, row: DeviceRow, check: Checker) -> tuple[DeviceRow, Assessment]:
        """The row with what `check` finds wrong, if anything."""
        outcome = check.judge(_FUNCTION, self.limits, {})
        if not outcome.worst.ok and row.ok and self.device != "cpu":
            with tolerating("the check without TF32"), arrays.without_tf32():
                if check.outcome(_FUNCTION, self.limits).worst.ok:
                    return replace(row, cause=Cause.TF32), outcome
        self._unchecked |= outcome.unchecked
        if row.ok and not outcome.worst.ok:
            found_with = None if outcome.change == GIVEN else outcome.change.describe()
            row = replace(row, cause=None, found_with=found_with, **vars(outcome.worst))
        if outcome.stale == _FUNCTION:
            self.findings.append(findings.cached_result(sign="stale"))
            row = replace(row, cause=Cause.CACHED)
        elif found := lower_precision_in(outcome, self.name, _REFERENCE):
            self.findings.append(found)
            row = replace(row, cause=Cause.LOWER_PRECISION)
        return row, outcome

    def _sign_of_replay(self, trials: Trials, outcome: Assessment) -> str | None:
        """Only a function that is its own baseline can agree with it by replaying."""
        if not trials.versions[_REFERENCE].gets_copies:
            return None
        if self.reference.subject and outcome.seconds.keys() - {GIVEN} and not outcome.followed:
            self._unchecked["the result"] = "stays the same on new values, so give a reference"
        return sign_of_replay(trials, _FUNCTION, outcome)

    def _with_backward(self, row: DeviceRow) -> DeviceRow:
        forward = self._versions()
        first, own = (backward.float_arguments(v.workload.args) for v in forward.values())
        timed = forward[_FUNCTION].workload
        if not (own or any(map(gradients.collects_gradient, arrays_in([timed.fn, *timed.args])))):
            return row
        tensors = [(first.get(name), t) for name, t in own.items() if pytorch.is_tensor(t)]
        optional = [pair for pair in tensors if not pair[1].requires_grad]
        versions = {
            name: Version(replace(v.workload, fn=backward.with_backward(v.workload.fn)), v.context)
            for name, v in forward.items()
        }
        try:
            _require_gradients(optional, True)
            trials = Trials(versions, state_of(versions))
            ran = [_differentiates(version) for version in versions.values()]
            # A function need not be differentiable in an input that does not ask for a gradient.
            lacking = [p for p in optional if any(getattr(t, "grad", None) is None for t in p)]
            _require_gradients(lacking, False)
            why_not = "" if all(ran) else "the result is not differentiable"
        except Exception as error:
            log("the backward pass failed", error)
            why_not = f"it raises {first_line(error)}"
        if why_not:
            self.backward = f"not checked: {why_not}"
            if len(optional) < len(tensors):  # an argument asks for its gradient
                self._unchecked["the backward pass"] = f"was left out, as {why_not}"
            return row
        row, outcome = self._judged(row, Checker(trials, changes=()))
        if row.ok and (problem := self._against_differences(forward[_REFERENCE], trials)):
            row = replace(row, **vars(Agreement(ok=False, problem=problem)))
        left_out = [name for name, tensor in own.items() if any(tensor is t for _, t in lacking)]
        self.backward = _agreeing(outcome.compared) if row.ok else "the gradients differ"
        self.backward += f"; one side gives none for {', '.join(left_out)}" if left_out else ""
        return row

    def _against_differences(self, version: Version, trials: Trials) -> str:
        held = (each for each in trials.state.held if _REFERENCE in each.reached_by)
        inputs = {h.name: h.array for h in held if gradients.collects_gradient(h.array)}
        if version.gets_copies and inputs:
            with tolerating("taking finite differences"), version.context():
                trials.state.restore()
                fn, args = version.workload.fn, version.workload.args
                return backward.wrong_by_differences(fn, args, inputs)
        return ""


def _differentiates(version: Version) -> bool:
    with version.context():
        result: Any = version.workload.fn(*version.workload.args)
    return bool(result.were_computed)


def _require_gradients(pairs: list[tuple[Any, Any]], required: bool) -> None:
    for tensor in filter(pytorch.is_tensor, (tensor for pair in pairs for tensor in pair)):
        tensor.grad = None
        tensor.requires_grad_(required)


def _agreeing(outputs: list[str]) -> str:
    first, *more = [
        name.removeprefix(GRADIENT) for name in outputs if name.startswith(GRADIENT)
    ] or ["no input"]
    return f"the gradients agree for {first}" + (f" and {len(more):,} more" if more else "")
