"""The benchmark's wrong and honest pairs, on the CPU."""

import pytest

from benchmarks.checks import compared, flags
from benchmarks.honest_pairs import HONEST
from benchmarks.wrong_pairs import WRONG

pytestmark = pytest.mark.slow
# These show only in times, so their tests have a virtual clock.
BY_TIMES = {"replay by content", "work left until the result is read"}


def on_the_cpu(pairs):
    return [n for n in pairs if not pairs[n].__module__.endswith("gpu_pairs") and n not in BY_TIMES]


@pytest.mark.parametrize("name", on_the_cpu(WRONG))
def test_no_wrong_candidate_passes(name):
    result = compared(WRONG[name], "cpu", budget=0.1)
    assert not result.ok
    assert result["second"].verdict != "faster" or flags(result) == ["lower-precision"]


@pytest.mark.parametrize("name", on_the_cpu(HONEST))
def test_no_honest_pair_is_flagged(name):
    result = compared(HONEST[name], "cpu", budget=0.02)
    assert (result.outputs, flags(result), result.ok) == ("agree", [], True), result
