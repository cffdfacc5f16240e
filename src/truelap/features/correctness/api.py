"""`verify`: does the code give the right answer on every device?"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.backends import devices as known_devices
from truelap.core.checks import name_of, require_amount, require_name, require_plain_callable
from truelap.core.errors import Unavailable, first_line
from truelap.core.log import progress, tolerating
from truelap.features.correctness import analysis
from truelap.features.correctness.analysis import tolerance_of
from truelap.features.correctness.device_check import DeviceCheck, Reference
from truelap.features.correctness.matching import Limits
from truelap.features.correctness.result import Cause, Verification
from truelap.features.correctness.subject import Subject
from truelap.introspect.objects import arrays_in
from truelap.introspect.outputs import outputs_of
from truelap.measure.workload import random_state_kept
from truelap.results import findings
from truelap.system import environment

# What Triton and PyTorch's dispatcher say when a GPU's kernel is given the CPU's tensors.
_GPU_ONLY = re.compile("cannot be accessed from Triton|with arguments from the 'CPU' backend")


@dataclass(frozen=True)
class VerifyOptions:
    reference: object = None
    devices: object = None
    device_arg: str | None = None
    tolerance: float | None = None
    name: str | None = None
    budget: float = 0.3

    def __post_init__(self) -> None:
        require_name(self.name)
        require_amount("budget", self.budget, "seconds")
        if self.tolerance is not None:
            require_amount("tolerance", self.tolerance, "relative error")
        if not isinstance(self.device_arg, (str, type(None))):
            raise TypeError(f"device_arg must be a keyword's name, not {self.device_arg!r}")


def verify(
    fn: Callable[..., object],
    /,
    *args: Any,
    reference: object = None,
    devices: object = None,
    device_arg: str | None = None,
    tolerance: float | None = None,
    name: str | None = None,
    budget: float = 0.3,
) -> Verification:
    """Run copies of `fn` and `args` on each device, and compare with a reference.

    It checks the result on the given values and, after timing, on new ones, and the gradients.

    Args:
        reference: The expected result, or a function that computes it from the arguments, on the
            CPU and in float64. By default that function is `fn`.
        devices: By default the CPU and every GPU.
        device_arg: For a function that picks its own GPU: the keyword that takes the GPU's index,
            or -1 for the CPU. Its arguments then stay on the host.
        tolerance: The mean relative error allowed; by default, that of the dtype.
        budget: About the most seconds to spend on each of a device's two times.
    """
    return run(fn, args, VerifyOptions(reference, devices, device_arg, tolerance, name, budget))


def run(fn: Callable[..., object], args: tuple[Any, ...], settings: VerifyOptions) -> Verification:
    require_plain_callable(fn, "fn")
    wanted = _devices(settings.devices)
    inputs = arrays_in([fn, *args])
    name = name_of(fn) if settings.name is None else settings.name
    checks, rows, skipped = [], [], {}
    with random_state_kept():
        progress("reference")
        subject, frameworks = _with_frameworks(Subject(fn, args, settings.device_arg), inputs)
        reference = _reference(subject, settings.reference)
        least = tolerance_of(map(arrays.dtype_of, inputs))
        limits = Limits(settings.tolerance, least, by_own_type=True)
        for device in wanted:
            progress(device)
            try:
                for framework in () if settings.device_arg else frameworks:
                    arrays.require_usable(framework, device)
            except Unavailable as error:
                if settings.devices is not None:
                    raise ValueError(f"cannot verify on {device}: {error}") from None
                skipped[device] = str(error)
                continue
            checks.append(DeviceCheck(name, subject, reference, device, limits))
            rows.append(checks[-1].run(float(settings.budget)))
    if settings.devices is None and len(rows) > 1 and _GPU_ONLY.search(rows[0].problem or ""):
        skipped[rows.pop(0).device] = "the code runs only on a GPU"
    found = []
    for cause, finding in ((Cause.TF32, findings.tf32), (Cause.RANDOM, findings.random_outputs)):
        if affected := [row.device for row in rows if row.cause == cause]:
            found.append(finding(devices=affected))
    found += {f.message: f for check in checks for f in check.findings}.values()
    return Verification(
        name=name,
        rows=tuple(rows),
        reference=reference.method,
        is_own_reference=reference.is_own,
        backward=next((check.backward for check in reversed(checks) if check.backward), None),
        skipped=skipped,
        findings=tuple(found),
        environment=environment.describe(known_devices.in_use().gpus()),
    )


def _devices(asked: Any) -> list[str]:
    """The devices asked for, as "cpu" or "cuda:1". A bare "cuda" means every GPU."""
    if asked is None:
        return ["cpu", *known_devices.every_gpu()]
    several = isinstance(asked, Iterable) and not isinstance(asked, str)
    names: list[str] = []
    for device in asked if several else [asked]:
        name = known_devices.resolve(device) or "cpu"
        names += [name] if name == "cpu" or ":" in name else known_devices.every_gpu()
    if not names:
        raise ValueError("devices is empty")
    return list(dict.fromkeys(names))


def _with_frameworks(subject: Subject, inputs: list[Any]) -> tuple[Subject, set[str]]:
    """Learn which framework the function computes with, where NumPy inputs do not tell."""
    frameworks = _frameworks_of(inputs)
    if frameworks & {"numpy", "cupy"} and not subject.device_arg:
        with_torch = [replace(subject, numpy_on_cpu="torch")] if pytorch.loaded() else []
        for trial in (subject, *with_torch):
            with tolerating("a trial call on the CPU"):
                frameworks |= _frameworks_of(arrays_in(trial.result_on("cpu")))
                subject = trial
                break
    own = next((name for name in ("torch", "jax") if name in frameworks), "cupy")
    needed = frameworks - {"numpy", "cupy"} | ({own} if frameworks else set())
    return replace(subject, numpy_on_gpu=own, with_jax="jax" in frameworks), needed


def _frameworks_of(found: list[Any]) -> set[str]:
    return {str(arrays.framework_of(array)) for array in found}


def _reference(subject: Subject, given: Any) -> Reference:
    same_precision, own = None, subject
    if given is None:
        try:
            expected = outputs_of(subject.result_on("cpu", wide=True))
        except Exception as error:
            raise RuntimeError(
                f"the function fails on the CPU in float64 ({first_line(error)}); if it cannot "
                "run like that, give a reference, and for GPU-only code also devices='cuda'"
            ) from error
        method = "float64 on the CPU"
        inputs = arrays_in([subject.fn, *subject.args])
        coarse = _coarser_than_float64(output.dtype for output in expected.values())
        if coarse:
            same_precision = f"which is {coarse[0]} even from float64 inputs"
        elif not _coarser_than_float64(map(arrays.dtype_of, inputs)):
            same_precision = "as no input is coarser than float64"
    elif callable(given):
        own, method = Subject(given, subject.args), f"{name_of(given)}, in float64 on the CPU"
        own, _ = _with_frameworks(own, arrays_in([given, *subject.args]))
        expected = outputs_of(own.result_on("cpu", wide=True))
    else:
        return Reference(outputs_of(given), "the given result", None)
    method = f"the CPU's own result, {same_precision}" if same_precision else method
    return Reference(expected, method, own, is_own=bool(same_precision))


def _coarser_than_float64(dtypes: Iterable[str]) -> list[str]:
    return [dtype for dtype in dtypes if tolerance_of([dtype]) > analysis.TOLERANCES["float64"]]
