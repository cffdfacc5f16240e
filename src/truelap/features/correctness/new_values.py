"""Other values for an input, which stay within whatever domain its given values are in.

Random values would not: an index out of range ends a process on a GPU, and honest code may count
on probabilities that sum to one, or on a matrix that is positive definite. Halving and rotating
are also exact, so that copies of an input in other precisions stay equal.
"""

from dataclasses import dataclass
from typing import Any

from truelap.backends.array_values import cast, identical, kind_of, library_of, positions
from truelap.backends.arrays import dtype_of

_NEAR = 0.02  # distance from 1 within which a row's sum or length counts as normalised
_ROWS_SEEN = 64  # rows that tell whether an array is normalised
_SMALLEST_STEP = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1.2e-7}  # a finer one rounds away


@dataclass(frozen=True)
class Refill:
    """What is done to the given values of the inputs. By default, nothing."""

    factor: float = 1.0
    shift: int = 0  # places by which the rows are rotated
    nudge: float = 0.0  # the share by which each value, also of a parameter, moves up or down
    seed: int = 0  # which values the nudge moves up; it also tells repeated calls apart
    only: str | None = None  # the one input to change
    calls: int = 1  # in a row, of which the last one's result counts
    forced: bool = False  # whether to scale integers and normalised values too, domain or not

    def describe(self) -> str:
        what = self.only or "the inputs"
        if self.calls > 1:
            return "two calls in a row"
        return f"the rows of {what} rotated" if self.shift else f"{what} halved"


GIVEN, HALVED, ROTATED = Refill(), Refill(factor=0.5), Refill(shift=1)
TWICE = Refill(calls=2)
FORCED = Refill(factor=0.5, forced=True)


def changed(values: Any, dtype: str, change: Refill) -> Any:
    """New values for an array of type `dtype`; `values` itself if the change does not suit it."""
    if 0 in values.shape or kind_of(values) not in "biufc":
        return values
    if change.shift and _can_rotate(values):
        values = library_of(values).roll(values, change.shift, _first_long_axis(values))
    if change.forced and kind_of(values) in "iu":
        values = values // round(1 / change.factor)  # which keeps indices in range, and in order
    elif change.forced and kind_of(values) in "fc":
        values = (values if values.any() else values + 1) * change.factor
    elif change.factor != 1 and _is_continuous(values) and not _is_normalised(values):
        values = values * change.factor
    if change.nudge and _is_continuous(values):
        step = max(change.nudge, _SMALLEST_STEP.get(dtype, 0.0))
        values = values + values * cast(noise_like(values, change.seed) * step, dtype_of(values))
    return values


def noise_like(values: Any, seed: int) -> Any:
    """Multiples of 1/8 from -1 to 1 that look random, and are the same in every framework."""
    mixed = (positions(values) + 7919 * (seed + 1)) % 1_000_003
    for _ in range(2):
        mixed = (mixed * mixed + 12_345) % 2_147_483_647
    return (cast(mixed % 17, "float32") - 8) / 8


def _is_continuous(values: Any) -> bool:
    """False for integers, and for floats that hold labels, counts or a mask of zeros and ones."""
    if kind_of(values) != "f":
        return kind_of(values) == "c"
    return not identical(values, values.round())


def _is_normalised(values: Any) -> bool:
    """Whether values sum to one, or have a length of one, along some axis or as a whole."""
    library, dimensions = library_of(values), len(values.shape)
    parts = [values.reshape(1, -1)] if dimensions else []
    for axis in range(dimensions if dimensions > 1 else 0):
        lines = library.moveaxis(values, axis, -1)
        parts.append(lines[(0,) * (dimensions - 2)][:_ROWS_SEEN])
    for rows in parts:
        sizes = cast(abs(rows), "float32")
        totals = [sizes.sum(1), (sizes * sizes).sum(1)]
        if kind_of(rows) == "c":
            totals.append(sizes)  # phases
        elif rows.max() <= 0:
            totals.append(library.exp(-sizes).sum(1))  # logarithms of probabilities
        if any((abs(total - 1) < _NEAR).all() for total in totals):
            return True
    return False


def _first_long_axis(values: Any) -> int:
    return next((axis for axis, size in enumerate(values.shape) if size > 1), -1)


def _can_rotate(values: Any) -> bool:
    """False for sorted values, such as offsets, and for symmetric, triangular or band matrices."""
    if (axis := _first_long_axis(values)) < 0:
        return False
    values = values[(0,) * axis]
    if len(values.shape) == 2 and values.shape[0] == values.shape[1]:
        corners = values[0, -1].item(), values[-1, 0].item()
        row, column = (cast(abs(line), "float64") for line in (values[0], values[:, 0]))
        is_symmetric = bool((abs(row - column) <= _NEAR * row.max()).all())
        return all(corners) and not is_symmetric
    if kind_of(values) in "bc" or len(values.shape) > 1:
        return True
    return not ((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())
