"""Catching a version that replays a stored result, where new values do not show it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median_high

from truelap.backends import array_values
from truelap.features.correctness.analysis import match
from truelap.features.correctness.check import Assessment, Checker
from truelap.features.correctness.matching import Limits
from truelap.features.correctness.new_values import FORCED, GIVEN, Refill
from truelap.features.correctness.trials import Trials, Version, state_of
from truelap.measure.workload import Workload, time_calls

_SLOWER = 3  # times its timed calls that a call on new values takes, and the baseline's excess
_COLD_START = 1e-4  # seconds that any call may take longer after its inputs were rewritten
_REPEATS = 6  # calls on further new values, of which the fastest counts


def returns_stored_array(trials: Trials, name: str) -> bool:
    """Whether a version hands back an earlier result as it is, even once that has been spoiled."""
    inputs, _ = trials.inputs(name)
    first = trials.call(name, GIVEN, inputs)
    again = trials.call(name, GIVEN, inputs)
    # A new view of an old array, such as a slice of a table of positions, is no stored result.
    twice = set(map(id, again.arrays))
    stored = [a for a in first.arrays if id(a) in twice and array_values.is_writable(a)]
    if not stored or len(stored) < len(first.arrays) or first.returned_inputs:
        return False

    @contextmanager
    def spoiled() -> Iterator[None]:
        for array, values in zip(stored, saved, strict=True):
            array_values.overwrite(array, values == 0)
        yield

    saved = [array_values.snapshot(array) for array in stored]
    try:
        after = trials.call(name, GIVEN, inputs, around=spoiled)
    finally:
        for array, values in zip(stored, saved, strict=True):
            array_values.overwrite(array, values)
    repeatable = not match(first.returned, again.returned, Limits().of).failing
    return repeatable and bool(match(first.returned, after.returned, Limits().of).failing)


def sign_of_replay(trials: Trials, name: str, outcome: Assessment) -> str | None:
    """How a version that is its own baseline shows that it replays results, if it does."""
    if outcome.stale == name:
        return "stale"
    ignores_inputs = outcome.worst.ok and not outcome.followed and trials.inputs(name)[0]
    return "stored" if ignores_inputs and returns_stored_array(trials, name) else None


def replays_wrongly(workload: Workload) -> str | None:
    """The sign, if any, that code which was just timed ignores new values in its arguments."""
    versions = {"copies": Version(workload, gets_copies=True), "timed": Version(workload)}
    state = state_of(versions)
    if not any(held.is_argument for held in state.held) and not workload.setup:
        return None
    try:
        trials = Trials(versions, state)
        return sign_of_replay(trials, "timed", Checker(trials).outcome("timed", Limits()))
    finally:
        state.restore()


def slow_on_new_values(
    trials: Trials, name: str, outcome: Assessment, timed: dict[str, float]
) -> float | None:
    """The time of a call on new values, if that loses most of what the timed calls had gained.

    Such a version does the work once for each input, or only while it is being checked.
    `timed` has each version's time in the rounds.
    """
    first, usual = trials.baseline, timed[name]

    def loses_gain(seconds: float, baselines_excess: float) -> bool:
        gain = timed[first] - timed[name]
        enough = max(_COLD_START, gain / 2, _SLOWER * baselines_excess)
        return gain > 0 and seconds > _SLOWER * usual and seconds - usual > enough

    inputs, _ = trials.inputs(name)
    longest = max((s for change, s in outcome.seconds.items() if change != GIVEN), default=0)
    fastest, repeated = {first: math.inf, name: longest}, []
    for repeat in range(_REPEATS):
        if not loses_gain(fastest[name], 0):
            return None
        change = Refill(1 / (repeat + 3), repeat + 2, forced=FORCED in outcome.seconds)
        for who in fastest:
            fastest[who] = min(fastest[who], trials.call(who, change, inputs).seconds)
        # Load on the machine slows a plain call on the same values as much.
        repeated.append(time_calls(trials.versions[name].workload)[1])
    usual = max(usual, median_high(repeated))
    return fastest[name] if loses_gain(fastest[name], fastest[first] - timed[first]) else None
