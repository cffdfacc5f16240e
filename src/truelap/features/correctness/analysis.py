"""Whether two results agree, as far as their precision lets them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from truelap.backends.arrays import REAL_DTYPES
from truelap.features.correctness.result import (
    FOR_ONE_ELEMENT,
    Agreement,
    Cause,
    DeviceRow,
    OutputSample,
)
from truelap.introspect.outputs import Output, Outputs
from truelap.results import findings
from truelap.results.findings import Finding

# For the mean error. 16-bit types lose an ulp or two in all; wider ones pile up many roundings.
TOLERANCES = {
    "float64": 1e-10,
    "float32": 2e-5,
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
    "float8": 0.15,
}
TF32_TOLERANCE = TOLERANCES["float16"]  # they have the same mantissa
_CHUNK, _POINTS = 1 << 20, 400
_SMALLEST_MASK = 9e3
_LARGEST_ERROR = 1e100


def tolerance_of(dtypes: Iterable[str]) -> float:
    """That of the finest floating type among them; 0 if there is none."""
    names = (REAL_DTYPES.get(dtype, dtype.partition("_")[0]) for dtype in dtypes)
    return min((TOLERANCES[name] for name in names if name in TOLERANCES), default=0.0)


def agreement(
    expected: Outputs, actual: Outputs, least: float, tolerance: float | None = None
) -> Agreement:
    """That of the output which agrees least.

    Unless `tolerance` is given, floats get that of their dtype, and at least `least`.
    """
    if expected.keys() != actual.keys():
        got, wanted = (", ".join(list(side)[:5]) or "nothing" for side in (actual, expected))
        counts = f"{len(actual)} outputs ({got}), not {len(expected)} ({wanted})"
        return Agreement(ok=False, problem=f"it returns {counts}")
    parts = []
    for name in expected:
        own = max(tolerance_of([side[name].dtype]) for side in (expected, actual))
        allowed = (own and max(own, least)) if tolerance is None else tolerance
        parts.append(_one_output(name, expected[name], actual[name], allowed))
    worst = max(parts, key=_badness, default=Agreement(ok=True))
    return replace(worst, nan_mismatches=sum(part.nan_mismatches for part in parts))


def has_finite_values(outputs: Outputs) -> bool:
    """Results that are all NaN agree, and show nothing by it."""
    import numpy as np

    return any(
        not numeric or not values.size or np.isfinite(values).any()
        for values, _, numeric in outputs.values()
    )


def _badness(part: Agreement) -> tuple[bool, bool, float, bool]:
    error = (part.relative_error or 0) / (part.tolerance or 1)
    return not part.ok, bool(part.problem), error, bool(part.trace)


def _one_output(name: str, expected: Output, actual: Output, tolerance: float) -> Agreement:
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
    return _numbers(name, shape, expected.values.ravel(), actual.values.ravel(), tolerance)


def _numbers(
    name: str, shape: tuple[int, ...], expected: Any, actual: Any, tolerance: float
) -> Agreement:
    import numpy as np

    step = -(-expected.size // _POINTS)
    length = step * -(-_CHUNK // step)  # in pieces, so that a large output needs little memory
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
    return Agreement(
        ok=close if tolerance else not unequal,
        relative_error=mean,
        largest_error=largest,
        tolerance=tolerance,
        worst=f"{place} is {_shown(actual[at])}, not {_shown(expected[at])}" if unequal else None,
        nan_mismatches=mismatches,
        trace=OutputSample(
            name, step, _sampled(expected[::step]), _sampled(actual[::step]), tuple(peaks)
        ),
    )


def _wide(values: Any) -> Any:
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
    """The mean and the largest."""
    total, count, top = 0.0, 0, 0.0
    for piece in pieces:
        sizes = abs(_wide(values[piece]))
        sizes = sizes[sizes < below]
        total += float((sizes / values.size).sum())
        count, top = count + sizes.size, max(top, float(sizes.max(initial=0)))
    return total * (values.size / max(1, count)), top


def _errors(expected: Any, actual: Any, scale: float) -> tuple[Any, Any, Any]:
    """Relative to an element's own size, or to the scale where that is larger."""
    import numpy as np

    wanted, got = _wide(expected), _wide(actual)
    finite = np.isfinite(wanted) & np.isfinite(got)
    differs = (expected != actual) & ~(np.isnan(wanted) & np.isnan(got))
    errors = np.abs(got - wanted) / np.maximum(np.abs(wanted), scale)
    return np.where(finite, np.fmin(errors, _LARGEST_ERROR), 0.0), differs, differs & ~finite


def _shown(value: Any) -> str:
    number = value.item()
    return str(number) if isinstance(number, int) else f"{number:.9g}"


def _sampled(values: Any) -> tuple[Any, ...]:
    import numpy as np

    real = np.abs(values) if values.dtype.kind == "c" else _wide(values)
    return tuple(float(value) if np.isfinite(value) else None for value in real)


def about_outputs(name: str, first: str, found: Agreement) -> Finding:
    return findings.outputs_differ(
        candidate=name,
        baseline=first,
        difference=found.problem or found.worst or "",
        error=found.relative_error,
        tolerance=found.tolerance,
    )


def about_causes(rows: Sequence[DeviceRow]) -> Iterator[Finding]:
    for cause, finding in ((Cause.TF32, findings.tf32), (Cause.RANDOM, findings.random_outputs)):
        if devices := [row.device for row in rows if row.cause == cause]:
            yield finding(devices=devices)
