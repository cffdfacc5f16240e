"""Whether the candidates of a comparison return the same."""

from dataclasses import dataclass, field

from truelap.analysis.agreement import TF32_TOLERANCE, about_outputs, agreement, tolerance_of
from truelap.backends import arrays
from truelap.measure.arrays import arrays_in
from truelap.measure.job import Job
from truelap.measure.outputs import Outputs, outputs_of
from truelap.measure.randomness import random_state_kept
from truelap.measure.rounds import naming
from truelap.results.base import Finding
from truelap.results.timing import Timing


@dataclass(frozen=True)
class Checked:
    method: str
    differing: dict[str, Finding] = field(default_factory=dict)


def check_outputs(
    jobs: dict[str, Job], timings: dict[str, Timing], tolerance: float | None
) -> Checked:
    first, *others = jobs
    expected, least = _outputs(first, jobs[first])
    if any("tf32" in kernel.full_name for t in timings.values() for kernel in t.kernels):
        least = max(least, TF32_TOLERANCE)
    differing, repeatable = {}, None
    for name in others:
        actual, its_least = _outputs(name, jobs[name])
        if not expected and not actual:
            return Checked("not checked: the calls return nothing that can be compared")
        found = agreement(expected, actual, max(least, its_least), tolerance)
        if found.ok:
            continue
        if repeatable is None:
            repeatable = agreement(expected, _outputs(first, jobs[first])[0], least, tolerance).ok
        if not repeatable:
            return Checked(f"not checked: {first} returns something else each time")
        differing[name] = about_outputs(name, first, found)
    return Checked("differ" if differing else "agree", differing)


def _outputs(name: str, job: Job) -> tuple[Outputs, float]:
    """From the same random state for all, with the tolerance that the inputs' precision implies."""
    with naming(name), random_state_kept():
        args = job.prepare()
        result = job.fn(*args)
        job.finish(result, 0.0)
    # Code that works in place leaves its result in the arguments that setup made.
    in_place = result is None and job.setup
    outputs = outputs_of(args, "arguments") if in_place else outputs_of(result)
    return outputs, tolerance_of(map(arrays.dtype_of, arrays_in([job.fn, *args])))
