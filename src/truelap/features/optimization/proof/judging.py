"""Judging a version against the original, by how far rounding alone moves the original.

The yardstick is a run of the original whose weights and inputs were nudged by one rounding of the
version's precision. No fixed tolerance serves: that moves a transformer's gradients by 1%, and
those of a freshly initialised ResNet-50 by over 100%.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from truelap.core.units import percent, times
from truelap.features.optimization.proof.sketches import UPDATE, Key, Quantity, Sketch, StepSketches

# The largest relative error of one rounding. Float32's and float64's also cover the order of a sum.
ROUNDING = {"float64": 1e-13, "float32": 1e-5, "tf32": 2**-11, "float16": 2**-11, "bfloat16": 2**-8}

# Whether a ReLU near zero flips, and with it a part of a gradient, is luck in any one nudged run.
# So before such an error is a fault, the original is nudged further, by these many roundings. Going
# both ways flips nearly all that the version could have flipped.
FURTHER_NUDGES = (3, -3)

_MARGIN = 4  # times the yardstick's error that a version may have
_FEW = 4  # values; a margin is doubled for this many, as their error is largely luck
_DULL = 0.3  # a limit on the relative error above which it would let real faults pass
_SENSITIVE = 0.05  # the error of a result from which a lower precision needs a closer look
# The error of a result that no depth of network excuses. A fresh ResNet-50's logits move by 0.1 to
# 0.4 in bfloat16, and it trains as well; but in inference a result is used as it is.
_RUINED_IN_TRAINING, _RUINED_IN_INFERENCE = 0.8, 0.1
_JUMP = 10  # times the error of all earlier layers, which only cancellation brings about at once
_NOISE = 1e-5  # of the largest gradient; a smaller one that rounding moves is truly zero
_ENOUGH_FOR_A_NORM = 16  # values; the norm of fewer says nothing where their distance does not


@dataclass(frozen=True)
class Ruling:
    fault: str | None = None  # None if the version passes
    dull: tuple[str, ...] = ()  # what rounding moves so far that only its size was compared
    may_be_luck: bool = False  # whether further nudged runs could excuse the fault


class _Refused(Exception):
    pass


class _BeyondSpread(_Refused):
    pass


class _ThreeRuns(NamedTuple):
    number: int
    original: StepSketches
    nudged: StepSketches
    version: StepSketches


def error_of(one: Sketch, other: Sketch | None) -> float:
    """The distance between two arrays, relative to the first one's norm."""
    if other is None or (one.form, one.not_finite) != (other.form, other.not_finite):
        return math.inf
    distance = float(np.linalg.norm(one.sums - other.sums))
    return distance / one.norm if one.norm else math.inf if distance else 0.0


def judge(
    original: Sequence[StepSketches],
    nudged: Sequence[StepSketches],
    version: Sequence[StepSketches],
    rounding: float,
    lowers_to: str | None = None,
    further: Sequence[Sequence[StepSketches]] = (),
) -> Ruling:
    """`lowers_to` names the version's precision, if it is lower than the original's.

    `further` has the runs with `FURTHER_NUDGES`, if they were made.
    """
    if min(len(version), len(nudged)) < len(original):
        return Ruling(f"it ends after {len(version)} steps, and the original does not")
    try:
        _require_a_yardstick(original[0], nudged[0])
        if lowers_to:
            _require_no_cancellation(original[0], nudged[0], rounding, lowers_to)
        spreads, dull, drift = defaultdict[Key, float](float), list[str](), 0.0
        for number, runs in enumerate(zip(original, nudged, version, strict=False), 1):
            # A large learning rate can move a right version's weights further than the nudge did.
            step, wider = _ThreeRuns(number, *runs), max(1.0, drift / rounding)
            _widen(spreads, step, [run[number - 1] for run in further if len(run) >= number])
            names = list(_compare(step, spreads, rounding, wider))
            drift += _drift(step)
            dull += names if number == 1 else []
    except _Refused as refusal:
        return Ruling(str(refusal), may_be_luck=isinstance(refusal, _BeyondSpread))
    return Ruling(None, tuple(dull))


def _follows_a_gradient(kind: Quantity, number: int) -> bool:
    return kind in (Quantity.GRADIENT, Quantity.UPDATE) or (number > 1 and kind != Quantity.BATCH)


def _widen(spreads: dict[Key, float], step: _ThreeRuns, further: list[StepSketches]) -> None:
    """Runs drift apart, so a step is allowed what any earlier one was."""
    learns = any(kind == Quantity.GRADIENT for kind, _ in step.original)
    for key, own in step.original.items():
        runs = [
            step.nudged,
            *(further if learns and _follows_a_gradient(key[0], step.number) else ()),
        ]
        spreads[key] = max(spreads[key], *(error_of(own, run.get(key)) for run in runs))


def _drift(step: _ThreeRuns) -> float:
    """How far a step's update, which has passed, takes the weights from the original's."""
    own = step.original.get(UPDATE)
    return error_of(own, step.version[UPDATE]) * own.norm / own.base if own and own.base else 0.0


def _require_a_yardstick(original: StepSketches, nudged: StepSketches) -> None:
    compared = (own for (kind, _), own in original.items() if kind != Quantity.BATCH)
    if not any(own.size > own.not_finite for own in compared):
        raise _Refused("the original gives no finite result or gradient to compare with")
    batch = next(
        (key for key, own in original.items() if key[0] == Quantity.BATCH and own.size), None
    )
    if batch and error_of(original[batch], nudged.get(batch)):
        raise _Refused(f"{batch[1]} differs between two runs of the original, so seed its data")


def _require_no_cancellation(
    original: StepSketches, nudged: StepSketches, rounding: float, precision: str
) -> None:
    """A deep network amplifies an error layer by layer, and trains well all the same. A difference
    of nearly equal numbers does so at once, and its result is then noise.
    """
    so_far, jump = rounding, None
    ruined = _RUINED_IN_TRAINING if _norm_of_gradients(original) else _RUINED_IN_INFERENCE
    for (kind, name), own in original.items():
        if kind in (Quantity.LAYER, Quantity.RESULT) and own.size:
            error = error_of(own, nudged.get((kind, name)))
            jump = jump or (name if error > max(_JUMP * so_far, _SENSITIVE) else None)
            if kind == Quantity.RESULT and error > (_SENSITIVE if jump else ruined):
                where = f", most of it in {jump}" if jump and jump != name else ""
                by = f"moves {name} by {percent(error)}" if error < 1 else f"ruins {name}"
                raise _Refused(f"one rounding to {precision} {by}{where}")
            so_far = max(so_far, error)
    sizes = [_norm_of_gradients(run) for run in (original, nudged)]
    if _log_ratio(*sizes) > _DULL:
        raise _Refused(f"one rounding to {precision} changes the size of the gradients")


def _norm_of_gradients(step: StepSketches) -> float:
    return math.hypot(*(own.norm for key, own in step.items() if key[0] == Quantity.GRADIENT))


def _log_ratio(one: float, other: float) -> float:
    return abs(math.log(one / other)) if one and other else math.inf if one or other else 0.0


def _magnitude(own: Sketch) -> float:
    return own.norm / math.sqrt(own.size or 1)


def _compare(
    step: _ThreeRuns, spreads: dict[Key, float], rounding: float, wider: float
) -> Iterator[str]:
    """Raise at the first fault. Yields the names of what could be compared only by its size."""
    keys = sorted((k for k in step.original if k[0] != Quantity.LAYER), key=lambda k: k[0].value)
    gradients = [key for key in keys if key[0] == Quantity.GRADIENT]
    largest = max((_magnitude(step.original[key]) for key in gradients), default=0.0)
    zeros = {
        key
        for key in gradients
        if _magnitude(step.original[key]) <= _NOISE * largest and spreads[key] > _SENSITIVE
    }
    real = [key for key in gradients if key not in zeros]
    typical = median([spreads[key] for key in real] or [0.0])
    leeway = _leeway_for_sizes(step, real)
    for key in keys:
        own, other, (kind, name) = step.original[key], step.version.get(key), key
        place = f"in step {step.number}, {name}"
        if spreads[key] == math.inf and kind == Quantity.STATE:
            continue  # such as a clock's reading
        other = _require_same_form(place, own, other)
        if key in zeros:  # as for a bias before a normalisation
            if _magnitude(other) > _JUMP * max(rounding, _NOISE) * largest:
                raise _Refused(f"{place} should be zero")
            continue
        least = 0.0 if own.is_whole or kind == Quantity.BATCH else rounding
        if kind == Quantity.UPDATE:  # Adam's goes by each gradient's sign, which rounding may flip
            least = math.sqrt(rounding)
        spread = max(least, spreads[key], typical if kind == Quantity.GRADIENT else 0.0)
        spread *= math.sqrt(wider) if kind == Quantity.UPDATE else wider
        limit = _MARGIN * (1 + _FEW / max(1, own.size)) * spread
        if (error := error_of(own, other)) > limit:
            may_be_luck = gradients and spread and _follows_a_gradient(kind, step.number)
            refusal = _BeyondSpread if may_be_luck else _Refused
            raise refusal(f"{place} {_off_by(kind, error, spread)}")
        if _MARGIN * spread > _DULL and kind in (Quantity.RESULT, Quantity.GRADIENT):
            if own.size >= _ENOUGH_FOR_A_NORM and _log_ratio(own.norm, other.norm) > leeway[kind]:
                raise _Refused(f"{place} is {times(other.norm / (own.norm or 1))} its right size")
            yield from [name] * (_MARGIN * spread >= 1)
    for kind, name in step.version.keys() - step.original.keys():
        if kind in (Quantity.RESULT, Quantity.GRADIENT) and step.version[kind, name].norm:
            raise _Refused(f"in step {step.number}, {name} is there, but not in the original")
    size, nudged, version = map(_norm_of_gradients, step[1:])
    is_off = _log_ratio(size, version) > max(_DULL, _MARGIN * _log_ratio(size, nudged))
    if is_off and step.number == 1:  # later, runs that are sensitive have drifted too far apart
        raise _Refused(f"in step 1, the gradients are {times(version / (size or 1))} their size")


def _leeway_for_sizes(step: _ThreeRuns, gradients: list[Key]) -> Mapping[Quantity, float]:
    """How far the logarithm of a norm may move, by how far any of its kind did when nudged."""
    leeway = defaultdict[Quantity, float](lambda: _DULL)
    for key in (*gradients, *(key for key in step.original if key[0] == Quantity.RESULT)):
        if (own := step.original[key]).size >= _ENOUGH_FOR_A_NORM and key in step.nudged:
            moved = _MARGIN * _log_ratio(own.norm, step.nudged[key].norm)
            leeway[key[0]] = max(leeway[key[0]], moved)
    return leeway


def _require_same_form(place: str, own: Sketch, other: Sketch | None) -> Sketch:
    if other is None:
        raise _Refused(f"{place} is missing")
    if other.form != own.form:
        raise _Refused(f"{place} has {other.form}, where the original has {own.form}")
    if other.not_finite != own.not_finite:
        raise _Refused(f"{place} {'overflows' if other.not_finite > own.not_finite else 'differs'}")
    return other


def _off_by(kind: Quantity, error: float, spread: float) -> str:
    if kind == Quantity.BATCH:
        return "is other data than the original's"
    if not spread or error == math.inf:
        return "differs from the original's"
    return f"is off by {error:.1e}, where rounding moves it by {spread:.1e}"
