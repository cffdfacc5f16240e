"""Turning off the debugging modes that a program was left in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from truelap.backends.debug_modes import ANOMALY_DETECTION, BLOCKING_LAUNCHES
from truelap.backends.pytorch import loaded
from truelap.features.optimization.remedy import Remedy, Spelling, Survey
from truelap.introspect.patching import Patches


def _can_turn_off(survey: Survey) -> set[str]:
    # CUDA reads its variable when it starts, which a callable's process has done already.
    known = {ANOMALY_DETECTION, *[BLOCKING_LAUNCHES] * survey.is_script}
    return known & set(survey.debug_modes)


@contextmanager
def _turned_off() -> Iterator[None]:
    torch = loaded()
    with Patches() as patches:
        before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        patches.callback(torch.set_anomaly_enabled, *before)
        torch.set_anomaly_enabled(False)
        patches.attribute(torch, "set_anomaly_enabled", lambda *args, **kwargs: None)
        if value := os.environ.pop(BLOCKING_LAUNCHES, None):
            patches.callback(os.environ.update, {BLOCKING_LAUNCHES: value})
        yield


def _lines(spelling: Spelling) -> list[str]:
    lines = {
        ANOMALY_DETECTION: [
            "torch.autograd.set_detect_anomaly(False)",
            "# Also remove any `with detect_anomaly()` from the step.",
        ],
        BLOCKING_LAUNCHES: [f"# Unset {BLOCKING_LAUNCHES} before Python starts."],
    }
    return [line for mode in sorted(_can_turn_off(spelling.survey)) for line in lines[mode]]


REMEDIES = [
    Remedy(
        "debug-off",
        lambda survey: {"none is on": not _can_turn_off(survey)},
        _lines,
        lambda: _turned_off,
        mends=("debug-mode",),
    )
]
