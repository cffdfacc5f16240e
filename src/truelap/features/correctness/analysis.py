"""Whether two results agree, as far as their precision lets them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from truelap.backends.arrays import REAL_DTYPES
from truelap.features.correctness.result import FOR_ONE_ELEMENT, Agreement, OutputSample
from truelap.introspect.outputs import Output, Outputs

# Mean relative error allowed. 16-bit types lose an ulp or two; wider ones pile up many roundings.
TOLERANCES = {
    "float64": 1e-10,
    "float32": 2e-5,
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
    "float8": 0.15,
}
TF32_TOLERANCE = TOLERANCES["float16"]  # TF32 has float16's mantissa
_CHUNK = 1 << 20  # elements compared at a time, so that a large output needs little memory
_PLOT_POINTS = 400  # the most elements of an output that are saved for its plot
_SMALLEST_MASK = 9e3  # magnitude from which a value may be a mask's fill, such as -1e4 or -1e9
_LARGEST_ERROR = 1e100  # relative errors are capped here, so that their sum stays finite


def tolerance_of(dtypes: Iterable[str]) -> float:
    """The tolerance of the most precise floating type among `dtypes`; 0 if there is none."""
    names = (REAL_DTYPES.get(dtype, dtype.partition("_")[0]) for dtype in dtypes)
    return min((TOLERANCES[name] for name in names if name in TOLERANCES), default=0.0)


def agreement(
    expected: Outputs, actual: Outputs, least: float, tolerance: float | None = None
) -> Agreement:
    """Compare two results output by output, and report the output that agrees least.

    Unless `tolerance` is given, floats get their dtype's tolerance, and at least `least`.
    """
    if expected.keys() != actual.keys():
        got, wanted = (", ".join(list(side)[:5]) or "nothing" for side in (actual, expected))
        counts = f"{len(actual)} outputs ({got}), not {len(expected)} ({wanted})"
        return Agreement(ok=False, problem=f"it returns {counts}")
    parts = []
    for name in expected:
        own = max(tolerance_of([side[name].dtype]) for side in (expected, actual))
        allowed = (own and max(own, least)) if tolerance is None else tolerance
        parts.append(_compare_output(name, expected[name], actual[name], allowed))
    worst = max(parts, key=_badness, default=Agreement(ok=True))
    return replace(worst, nan_mismatches=sum(part.nan_mismatches for part in parts))


def has_finite_values(outputs: Outputs) -> bool:
    """Whether there is anything to compare: results that are all NaN agree, but prove nothing."""
    import numpy as np

    return any(
        not numeric or not values.size or np.isfinite(values).any()
        for values, _, numeric in outputs.values()
    )


def _badness(part: Agreement) -> tuple[bool, bool, float, bool]:
    error = (part.relative_error or 0) / (part.tolerance or 1)
    return not part.ok, bool(part.problem), error, bool(part.trace)


def _compare_output(name: str, expected: Output, actual: Output, tolerance: float) -> Agreement:
    if not (expected.numeric and actual.numeric):
        if expected.numeric == actual.numeric and expected.values == actual.values:
            return Agreement(ok=True, relative_error=0.0, largest_error=0.0, tolerance=0.0)
        problem = f"{name} is {actual.values!r:.40}, not {expected.values!r:.40}"
        return Agreement(ok=False, problem=problem)
    shape = expected.values.shape
    if shape != actual.values.shape:
        return Agreement(ok=False, problem=f"{name} has shape {actual.values.shape}, not {shape}")
    if not expected.values.size:
        return Agreement(ok=True, relative_error=0.0, largest_error=0.0, tolerance=tolerance)
    return _compare_numbers(name, shape, expected.values.ravel(), actual.values.ravel(), tolerance)


def _compare_numbers(
    name: str, shape: tuple[int, ...], expected: Any, actual: Any, tolerance: float
) -> Agreement:
    import numpy as np

    step = -(-expected.size // _PLOT_POINTS)
    length = step * -(-_CHUNK // step)  # rounded up to whole steps
    pieces = [slice(start, start + length) for start in range(0, expected.size, length)]
    total, unequal, mismatches, worst, peaks = 0.0, 0, 0, (-1.0, 0), []
    with np.errstate(all="ignore"):
        scale = _scale(expected, pieces)
        for piece in pieces:
            errors, differs, not_finite = _errors(expected[piece], actual[piece], scale)
            total += float(errors.sum())
            unequal += int(differs.sum())
            mismatches += int(not_finite.sum())
            # Rounding to float64 can hide that large integers differ.
            rank = np.where(not_finite, np.inf, errors + differs * 1e-300)
            worst = max(worst, (float(rank.max()), piece.start + int(rank.argmax())))
            peaks += np.maximum.reduceat(errors, np.arange(0, errors.size, step)).tolist()
    mean, largest, at = total / expected.size, max(peaks), worst[1]
    close = mean <= tolerance and largest <= FOR_ONE_ELEMENT * tolerance and not mismatches
    index = ", ".join(str(i) for i in np.unravel_index(at, shape))
    place = f"{name}[{index}]" if shape else name
    sample = OutputSample(name, step, _real(expected[::step]), _real(actual[::step]), tuple(peaks))
    return Agreement(
        ok=close if tolerance else not unequal,
        relative_error=mean,
        largest_error=largest,
        tolerance=tolerance,
        worst=f"{place} is {_shown(actual[at])}, not {_shown(expected[at])}" if unequal else None,
        nan_mismatches=mismatches,
        trace=sample,
    )


def _in_float64(values: Any) -> Any:
    return values.astype(complex if values.dtype.kind == "c" else float, copy=False)


def _scale(expected: Any, pieces: list[slice]) -> float:
    """The mean magnitude of the finite values; 1 if all are zero, which makes errors absolute."""
    mean, top = _magnitudes(expected, pieces, math.inf)
    # Masks fill with one huge value, such as -1e9, beside which every error would look small.
    if top >= _SMALLEST_MASK:
        unmasked, next_largest = _magnitudes(expected, pieces, 0.95 * top)
        mean = unmasked if 0 < next_largest < top / 20 else mean
    return mean or 1.0


def _magnitudes(values: Any, pieces: list[slice], below: float) -> tuple[float, float]:
    """The mean and the largest of the magnitudes that are less than `below`."""
    total, count, top = 0.0, 0, 0.0
    for piece in pieces:
        sizes = abs(_in_float64(values[piece]))
        sizes = sizes[sizes < below]
        total += float((sizes / values.size).sum())
        count, top = count + sizes.size, max(top, float(sizes.max(initial=0)))
    return total * (values.size / max(1, count)), top


def _errors(expected: Any, actual: Any, scale: float) -> tuple[Any, Any, Any]:
    """Each element's relative error, whether it differs, and whether it is a NaN or inf mismatch.

    An error is relative to the element's own size, or to `scale` where that is larger.
    """
    import numpy as np

    wanted, got = _in_float64(expected), _in_float64(actual)
    finite = np.isfinite(wanted) & np.isfinite(got)
    differs = (expected != actual) & ~(np.isnan(wanted) & np.isnan(got))
    errors = np.abs(got - wanted) / np.maximum(np.abs(wanted), scale)
    return np.where(finite, np.fmin(errors, _LARGEST_ERROR), 0.0), differs, differs & ~finite


def _shown(value: Any) -> str:
    number = value.item()
    return str(number) if isinstance(number, int) else f"{number:.9g}"


def _real(values: Any) -> tuple[Any, ...]:
    import numpy as np

    real = np.abs(values) if values.dtype.kind == "c" else _in_float64(values)
    return tuple(float(value) if np.isfinite(value) else None for value in real)
