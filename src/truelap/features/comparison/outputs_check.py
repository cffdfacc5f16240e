"""Whether the candidates of a comparison return the same."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from truelap.backends import arrays
from truelap.core.log import tolerating
from truelap.features.comparison.result import OutputsCheck
from truelap.features.correctness import analysis as correctness
from truelap.features.timing.result import Timing
from truelap.introspect.copies import with_data_replaced
from truelap.introspect.objects import arrays_in
from truelap.introspect.outputs import Outputs, outputs_of
from truelap.measure.rounds import naming_errors
from truelap.measure.workload import Workload, random_state_kept
from truelap.results.findings import Finding, outputs_differ


@dataclass(frozen=True)
class Checked:
    outcome: OutputsCheck = OutputsCheck.NOT_CHECKED
    why_not: str = ""
    differing: dict[str, Finding] = field(default_factory=dict)


@dataclass(frozen=True)
class _Returned:
    outputs: Outputs
    arrays: list[Any]  # those in the result, held so that no later result takes their memory
    least: float  # the least tolerance, which the inputs' precision implies
    did_something: bool


def spare_copy(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A copy of the arguments for a call to change; the originals, if memory is short."""
    with tolerating("copying the arguments", RuntimeError, MemoryError):
        return tuple(with_data_replaced(args, arrays.duplicate))
    return args


def check_outputs(
    workloads: dict[str, Workload],
    timings: dict[str, Timing],
    args: tuple[Any, ...],
    tolerance: float | None,
) -> Checked:
    """Compare each candidate's result with the first's. `args` is a copy from before any call."""
    first = next(iter(workloads))
    expected = _call(first, workloads[first], args, [])

    def call(name: str) -> _Returned:
        return _call(name, workloads[name], args, expected.arrays)

    if not (team := workloads[first].team):
        return _judge(expected, call, timings, tolerance)
    made = {name: call(name) for name in workloads}  # up front, as all ranks must call alike
    by_rank = team.gather(_judge(expected, made.__getitem__, timings, tolerance))
    differing = {name: found for own in by_rank for name, found in own.differing.items()}
    if differing:
        return Checked(OutputsCheck.DIFFER, differing=differing)
    return max(by_rank, key=lambda own: own.outcome != OutputsCheck.AGREE)


def _judge(
    expected: _Returned,
    call: Callable[[str], _Returned],
    timings: dict[str, Timing],
    tolerance: float | None,
) -> Checked:
    first, *others = timings
    uses_tf32 = any("tf32" in kernel.full_name for t in timings.values() for kernel in t.kernels)
    least = max(expected.least, correctness.TF32_TOLERANCE if uses_tf32 else 0.0)
    differing, doubt = {}, None
    for name in others:
        actual = call(name)
        if not (expected.did_something or actual.did_something):
            return Checked(why_not="the calls return nothing that can be compared")
        least_here = max(least, actual.least)
        found = correctness.agreement(expected.outputs, actual.outputs, least_here, tolerance)
        if not found.ok:
            again = call(first)
            if not correctness.agreement(expected.outputs, again.outputs, least, tolerance).ok:
                return Checked(why_not=f"{first} returns something else each time")
            differing[name] = outputs_differ(
                candidate=name,
                baseline=first,
                difference=found.problem or found.worst or "",
                error=found.relative_error,
                tolerance=None if found.tolerance is None else float(found.tolerance),
            )
        elif not correctness.has_finite_values(expected.outputs):
            doubt = "no value in the results is finite"
        elif set(map(arrays.address, expected.arrays)) & set(map(arrays.address, actual.arrays)):
            doubt = f"{name} returns the very array that {first} does; make it an argument"
    if differing:
        return Checked(OutputsCheck.DIFFER, differing=differing)
    return Checked(why_not=doubt) if doubt else Checked(OutputsCheck.AGREE)


def _call(name: str, workload: Workload, args: tuple[Any, ...], like: list[Any]) -> _Returned:
    """Call a candidate on its own copy of the arguments, from the same random state as the rest."""
    with naming_errors(name), random_state_kept():
        before = workload.prepare() if workload.setup else args
        own = spare_copy(before or args)
        # Otherwise a kernel that skips part of its output could find an earlier answer there.
        arrays.scrub_free_memory(like)
        workload.backend.wait()
        result = workload.fn(*own)
        workload.finish(result, 0.0)
    least = correctness.tolerance_of(map(arrays.dtype_of, arrays_in([workload.fn, *own])))
    if outputs := outputs_of(result):
        return _Returned(outputs, arrays_in(result), least, True)
    # Code that returns nothing may leave its result in its arguments.
    outputs, untouched = outputs_of(own, "arguments"), outputs_of(before or args, "arguments")
    changed = bool(outputs) and not correctness.agreement(untouched, outputs, 0, 0).ok
    return _Returned(outputs, [], least, changed)
