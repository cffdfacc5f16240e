"""The relative error of one array against another, worked out on the device that holds them."""

import math
from typing import Any

from truelap.backends import array_values
from truelap.backends.array_values import in_float64, library_of
from truelap.backends.arrays import framework_of, to_numpy
from truelap.features.correctness.result import Agreement, OutputSample
from truelap.results.findings import FOR_ONE_ELEMENT

# Elements compared at a time: few enough for a CPU's cache, and enough to keep a GPU busy.
_HOST_CHUNK, _GPU_CHUNK = 1 << 17, 1 << 23
_PLOT_POINTS = 400  # the most elements of an output that are saved for its plot
_SMALLEST_MASK = 9e3  # magnitude from which a value may be a mask's fill, such as -1e4 or -1e9
_LARGEST_ERROR = 1e100  # relative errors are capped here, so that their sum stays finite


def compare_numbers(name: str, expected: Any, actual: Any, tolerance: float) -> Agreement:
    """How two arrays of one shape agree. They may not be empty."""
    import numpy as np

    shape = tuple(expected.shape)
    expected, actual = (side.reshape(-1) for side in array_values.side_by_side(expected, actual))
    library, step = library_of(expected), -(-len(expected) // _PLOT_POINTS)
    if array_values.identical(expected, actual):
        sample = _sample(name, step, expected, actual, [0.0] * len(expected[::step]))
        exact = {"relative_error": 0.0, "largest_error": 0.0, "tolerance": tolerance}
        return Agreement(ok=True, trace=sample, **exact)  # type: ignore[arg-type]
    total, mismatches, worst, peaks = 0.0, 0, (-1.0, 0), []
    with np.errstate(all="ignore"):
        scale = scale_of(expected)
        for piece in _pieces(expected, step):
            errors, differs, not_finite = _errors(expected[piece], actual[piece], scale)
            total += float(errors.sum())
            mismatches += int(not_finite.sum())
            # Rounding to float64 can hide that large integers differ.
            rank = library.where(not_finite, math.inf, errors + in_float64(differs) * 1e-300)
            worst = max(worst, (float(rank.max()), piece.start + int(rank.argmax())))
            peaks += _largest_of_each(step, errors)
    mean, largest, at = total / len(expected), max(peaks), worst[1]
    close = mean <= tolerance and largest <= FOR_ONE_ELEMENT * tolerance and not mismatches
    index = ", ".join(str(i) for i in np.unravel_index(at, shape))
    place = f"{name}[{index}]" if shape else name
    return Agreement(
        ok=bool(tolerance) and close,
        relative_error=mean,
        largest_error=largest,
        tolerance=tolerance,
        worst=f"{place} is {_shown(actual[at])}, not {_shown(expected[at])}",
        nan_mismatches=mismatches,
        trace=_sample(name, step, expected, actual, peaks),
    )


def scale_of(values: Any) -> float:
    """The mean magnitude of the finite values; 1 if all are zero, which makes errors absolute."""
    mean, top = magnitudes(values)
    # Masks fill with one huge value, such as -1e9, beside which every error would look small.
    if top >= _SMALLEST_MASK:
        unmasked, next_largest = magnitudes(values, 0.95 * top)
        mean = unmasked if 0 < next_largest < top / 20 else mean
    return mean or 1.0


def magnitudes(values: Any, below: float = math.inf) -> tuple[float, float]:
    """The mean and the largest of the magnitudes that are less than `below`."""
    values, total, count, top = values.reshape(-1), 0.0, 0, 0.0
    for piece in _pieces(values):
        sizes = abs(in_float64(values[piece]))
        counted = sizes < below
        sizes = library_of(values).where(counted, sizes, 0.0)
        total += float((sizes / len(values)).sum())
        count, top = count + int(counted.sum()), max(top, float(sizes.max()))
    return total * (len(values) / max(1, count)), top


def _pieces(values: Any, step: int = 1) -> list[slice]:
    chunk = _HOST_CHUNK if framework_of(values) == "numpy" else _GPU_CHUNK
    length = step * -(-chunk // step)  # rounded up to whole steps
    return [slice(start, start + length) for start in range(0, len(values), length)]


def _errors(expected: Any, actual: Any, scale: float) -> tuple[Any, Any, Any]:
    """Each element's relative error, whether it differs, and whether it is a NaN or inf mismatch.

    An error is relative to the element's own size, or to `scale` where that is larger.
    """
    library, wanted, got = library_of(expected), in_float64(expected), in_float64(actual)
    finite = library.isfinite(wanted) & library.isfinite(got)
    differs = (expected != actual) & ~(library.isnan(wanted) & library.isnan(got))
    errors = (abs(got - wanted) / abs(wanted).clip(scale, None)).clip(None, _LARGEST_ERROR)
    return library.where(finite, errors, 0.0), differs, differs & ~finite


def _largest_of_each(step: int, errors: Any) -> list[float]:
    whole = len(errors) // step * step
    peaks = library_of(errors).amax(errors[:whole].reshape(whole // step, step), 1).tolist()
    return [*peaks, float(errors[whole:].max())] if whole < len(errors) else [*peaks]


def _shown(value: Any) -> str:
    number = value.item()
    return str(number) if isinstance(number, int) else f"{number:.9g}"


def _sample(name: str, step: int, expected: Any, actual: Any, peaks: list[float]) -> OutputSample:
    return OutputSample(name, step, _real(expected[::step]), _real(actual[::step]), tuple(peaks))


def _real(values: Any) -> tuple[Any, ...]:
    values = to_numpy(values)
    real = abs(values) if values.dtype.kind == "c" else in_float64(values)
    return tuple(value if math.isfinite(value) else None for value in real.tolist())
