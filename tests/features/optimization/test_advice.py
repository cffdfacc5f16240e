"""Which line the advice of `optimize` names."""

from dataclasses import replace

import truelap
from tests.helpers import DATA
from truelap.features.optimization.trials import diagnosing
from truelap.features.training.result import Line, RunCause
from truelap.results.verdicts import Bound


def test_a_line_typed_at_a_prompt_is_named_but_not_the_trials_own_loop():
    (run,) = truelap.load(DATA / "v1-run.json")
    lines = Line("<string>:7", None, "other", 0.9), Line("<stdin>:3", None, "other", 0.1)
    cause = RunCause(Bound.HOST, Bound.HOST, time=1.0, share=0.5, gain=2.0)
    _, (advice,) = diagnosing.read(replace(run, lines=lines, causes=(cause,)))
    assert advice.place == "<stdin>:3"
