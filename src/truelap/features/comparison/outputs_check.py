"""Whether the candidates of a comparison return the same."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from truelap.backends import arrays
from truelap.core.log import tolerating
from truelap.features.comparison.result import OutputsCheck
from truelap.features.correctness.analysis import (
    TF32_TOLERANCE,
    about_outputs,
    agreement,
    has_finite_values,
    tolerance_of,
)
from truelap.features.timing.result import Timing
from truelap.introspect.copies import with_data_replaced
from truelap.introspect.objects import arrays_in
from truelap.introspect.outputs import Outputs, outputs_of
from truelap.measure.rounds import naming
from truelap.measure.workload import Workload, random_state_kept
from truelap.results.findings import Finding


@dataclass(frozen=True)
class Checked:
    outcome: OutputsCheck = OutputsCheck.NOT_CHECKED
    why_not: str = ""
    differing: dict[str, Finding] = field(default_factory=dict)

    @property
    def method(self) -> str:
        return f"{self.outcome}: {self.why_not}" if self.why_not else str(self.outcome)


@dataclass(frozen=True)
class _Returned:
    outputs: Outputs
    arrays: list[Any]
    """Those in the result. They are held, so that no later result can take their memory."""
    least: float
    """The tolerance that the inputs' precision implies."""
    did_something: bool


def spare_copy(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments that no call has changed yet; the originals, if memory is short."""
    with tolerating("copying the arguments", RuntimeError, MemoryError):
        return tuple(with_data_replaced(args, arrays.duplicate))
    return args


def check_outputs(
    workloads: dict[str, Workload],
    timings: dict[str, Timing],
    args: tuple[Any, ...],
    tolerance: float | None,
) -> Checked:
    """`args` is a spare copy from before any call."""
    first = next(iter(workloads))
    expected = _call(first, workloads[first], args, [])

    def call(name: str) -> _Returned:
        return _call(name, workloads[name], args, expected.arrays)

    if not (team := workloads[first].team):
        return _judge(expected, call, timings, tolerance)
    made = {name: call(name) for name in workloads}  # all, as no rank may make a call by itself
    everyones = team.gather(_judge(expected, made.__getitem__, timings, tolerance))
    differing = {name: found for own in everyones for name, found in own.differing.items()}
    if differing:
        return Checked(OutputsCheck.DIFFER, differing=differing)
    return max(everyones, key=lambda own: own.outcome != OutputsCheck.AGREE)


def _judge(
    expected: _Returned,
    call: Callable[[str], _Returned],
    timings: dict[str, Timing],
    tolerance: float | None,
) -> Checked:
    first, *others = timings
    uses_tf32 = any("tf32" in kernel.full_name for t in timings.values() for kernel in t.kernels)
    least = max(expected.least, uses_tf32 * TF32_TOLERANCE)
    differing, doubt = {}, None
    for name in others:
        actual = call(name)
        if not (expected.did_something or actual.did_something):
            return Checked(why_not="the calls return nothing that can be compared")
        found = agreement(expected.outputs, actual.outputs, max(least, actual.least), tolerance)
        if not found.ok:
            again = call(first)
            if not agreement(expected.outputs, again.outputs, least, tolerance).ok:
                return Checked(why_not=f"{first} returns something else each time")
            differing[name] = about_outputs(name, first, found)
        elif not has_finite_values(expected.outputs):
            doubt = "no value in them is finite"
        elif set(map(arrays.address, expected.arrays)) & set(map(arrays.address, actual.arrays)):
            doubt = f"{name} returns the very array that {first} does; make it an argument"
    if differing:
        return Checked(OutputsCheck.DIFFER, differing=differing)
    return Checked(why_not=doubt) if doubt else Checked(OutputsCheck.AGREE)


def _call(name: str, workload: Workload, args: tuple[Any, ...], like: list[Any]) -> _Returned:
    """From the same random state for all, and on arguments of its own."""
    with naming(name), random_state_kept():
        before = workload.prepare() if workload.setup else args
        own = spare_copy(before or args)
        # Or a kernel that skips part of its output would find the right answer already there.
        arrays.scrub_free_memory(like)
        workload.backend.wait()
        result = workload.fn(*own)
        workload.finish(result, 0.0)
    least = tolerance_of(map(arrays.dtype_of, arrays_in([workload.fn, *own])))
    if outputs := outputs_of(result):
        return _Returned(outputs, arrays_in(result), least, True)
    # Code that returns nothing may leave its result in its arguments.
    outputs, untouched = outputs_of(own, "arguments"), outputs_of(before or args, "arguments")
    return _Returned(
        outputs, [], least, bool(outputs) and not agreement(untouched, outputs, 0, 0).ok
    )
