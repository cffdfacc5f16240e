"""A whole search on a virtual clock, for a made-up script on a GPU."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from tests.features.optimization.test_climbing import transformer
from tests.features.optimization.test_judging import run
from tests.helpers import words
from truelap.features.optimization import analysis, investigation
from truelap.features.optimization.remedy import Survey
from truelap.features.optimization.trials.orders import Measured, TrialRanOut

START, COMPILING = 10, 35  # seconds


def searched(
    monkeypatch, budget, has_dropout=False, gradient_error=0.0, first_differs=False, noise=0.0
):
    clock, compiled = SimpleNamespace(now=0.0), set()
    paces = cycle((1 - noise, 1 + noise))  # of the original, in the last timing
    monkeypatch.setattr(investigation, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def launch(order, timeout):
        graph = frozenset({*order.remedies, order.without_dropout})
        compiles = any("compile" in name for name in order.remedies)
        compiling = compiles * (COMPILING / 6 if graph in compiled else COMPILING)
        seconds = START + compiling + order.window
        clock.now += min(seconds, timeout)
        if seconds > timeout:
            raise TrialRanOut("it had not finished")
        compiled.add(graph)
        survey = Survey(True, "cuda", trains=True, optimizers=1, fusable=1, has_dropout=has_dropout)
        survey.model_classes, survey.operators = ("GPT",), {"aten::mm", "scaled_dot_product"}
        # Only a nudge of more than one rounding flips what bfloat16 flips.
        flips = "bfloat16" in order.remedies or abs(order.nudge) > 2**-7
        steps = run(100, {"g1": gradient_error * flips})
        step = 0.1 / transformer(set(order.remedies))
        step *= 1 if order.checks or order.remedies else next(paces)
        is_odd = first_differs and order.surveys
        steps = run(100, {"g1": 5}) if is_odd else steps
        times = {"compiling": compiling, "stepping": seconds - START, "overhead": START}
        return Measured(steps, step=step, survey=survey, generators=is_odd, **times)

    search = investigation.Investigation(launch, budget, exact=False)
    search.run()
    return analysis.summarise(search, "train.py", None, False), clock.now


@pytest.mark.parametrize("has_dropout", [False, True])
@pytest.mark.parametrize("budget", [5, 30, 60, 100, 150, 200, 300, 3600])
def test_the_budget_is_kept(budget, has_dropout, monkeypatch):
    found, seconds = searched(monkeypatch, budget, has_dropout)
    assert seconds <= budget
    assert bool(found.remedies) == (budget >= (150 if has_dropout else 100))
    assert found.out_of_budget == (budget < 3600)
    if budget >= 300:
        assert {"bfloat16", "compile", "model-graphs"} <= set(found.remedies)


def test_what_was_tried_only_in_a_group_is_named(monkeypatch):
    assert "tried only with others" in words(searched(monkeypatch, 100)[0])
    assert "tried only with others" not in words(searched(monkeypatch, 3600)[0])


def test_with_time_to_spare_only_what_pays_is_kept(monkeypatch):
    found, _ = searched(monkeypatch, 3600)
    assert found.remedies == ("compile", "model-graphs", "bfloat16")
    assert found.speedup.median == pytest.approx(2.6 * 1.7)
    assert "took 35.0 s, which is repaid after 453 steps" in words(found)


@pytest.mark.parametrize(("noise", "pairs"), [(0, 3), (0.04, 5), (0.3, 12)])
def test_noise_buys_more_pairs_for_the_last_timing(noise, pairs, monkeypatch):
    assert len(searched(monkeypatch, 3600, noise=noise)[0].speedup.samples) == pairs


def test_a_lucky_yardstick_does_not_refuse_a_right_remedy(monkeypatch):
    assert "bfloat16" in searched(monkeypatch, 3600, gradient_error=0.1)[0].remedies


def test_a_first_run_that_drew_other_random_numbers_is_not_the_yardstick(monkeypatch):
    found, _ = searched(monkeypatch, 3600, first_differs=True)
    assert ("bfloat16" in found.remedies, "only the size" in words(found)) == (True, False)
