"""Drift, on times recorded from healthy code on a host that keeps changing its speed."""

import json
from statistics import fmean

import pytest

from tests.helpers import DATA
from truelap.measure.host_clock import STEADY_WITHIN, Samples

RECORDED = json.loads((DATA / "unsteady-host.json").read_text())


def share_called_unsteady(length, growth):
    def unsteady(start):
        window = slice(start, start + length)
        wall = [t * growth ** (i / length) for i, t in enumerate(RECORDED["wall_us"][window])]
        samples = Samples(wall, wall, 1, 0.0, False, RECORDED["yardstick_ns"][window])
        return abs(samples.code_drift) > STEADY_WITHIN

    return fmean(map(unsteady, range(0, len(RECORDED["wall_us"]) - length, 3)))


@pytest.mark.parametrize("length", [20, 35, 50])
def test_the_host_is_excused_and_growth_is_not(length):
    assert share_called_unsteady(length, growth=1) < 0.06
    assert share_called_unsteady(length, growth=2.5) > 0.7
