"""What a watched run of the original says: which remedies to try first, and what only an edit
can mend.
"""

from truelap.features.optimization.result import Advice
from truelap.features.training.result import Run
from truelap.results import findings
from truelap.results.verdicts import Bound

_WORTH_AN_EDIT = 1.1  # times as fast, at most
_EDITS = {
    Bound.DATA: "Make loading a sample cheaper, or see `truelap loader`",
    Bound.SYNC: "Wait for the GPU less often",
    Bound.HOST: "Do less in Python between the model's calls",
    findings.gc_pauses.code: "Make fewer Python objects, or call gc.freeze() before the loop",
    findings.recompiling.code: "Keep shapes the same, so that nothing is compiled again",
}


def read(run: Run) -> tuple[dict[str, float], tuple[Advice, ...]]:
    """Each cause's share of the run, and the advice."""
    if not run.step or run.verdict == Bound.UNKNOWN:
        return {}, ()
    shares = {finding.code: 0.0 for finding in run.findings}
    shares |= {str(cause.name): cause.share for cause in run.causes}
    advice = (
        Advice(str(cause.name), _EDITS[cause.name], cause.gain, _place(run, cause.name))
        for cause in run.causes
        if cause.name in _EDITS and cause.gain and cause.gain >= _WORTH_AN_EDIT
    )
    return shares, tuple(advice)


def _place(run: Run, cause: str) -> str | None:
    if cause == Bound.DATA:
        return next(iter(run.stages), None) if run.stages_explain_wait else None
    own = [line for line in run.lines if line.waits] if cause == Bound.SYNC else []
    own += [ln for ln in run.lines if ln.phase == "other" and not ln.waits and cause == Bound.HOST]
    own = [line for line in own if not line.place.startswith("<string>:")]  # the trial's own
    return max(own, key=lambda line: line.time).place if own else None
