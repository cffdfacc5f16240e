"""The result of a search."""

from truelap.core.estimate import estimate
from truelap.core.units import plural
from truelap.features.optimization import remedies
from truelap.features.optimization.investigation import Investigation
from truelap.features.optimization.pasting import code_for
from truelap.features.optimization.proof.sketches import Quantity
from truelap.features.optimization.result import Optimization
from truelap.results import findings
from truelap.system import environment, landlock

_MOST_NAMED = 2  # of the things that could not be compared in full


def summarise(
    search: Investigation, name: str, callable_name: str | None, interrupted: bool
) -> Optimization:
    """`callable_name` is the user's name for the callable, or None for a script."""
    original, survey, chosen = search.original, search.survey, remedies.named(search.winner)
    machine = (original and original.environment) or environment.describe({})
    speedup = estimate([search.trials[search.winner].speedup or 1.0 if chosen else 1.0])
    tried = {remedy for trial in search.trials.values() for remedy in trial.remedies}
    unreached = [n for n in remedies.CATALOGUE if n not in tried and n not in search.skipped]
    mended = {cause for remedy in chosen for cause in remedy.mends}
    gaps = _gaps(search) if chosen else []
    return Optimization(
        name=name,
        remedies=tuple(remedy.name for remedy in chosen),
        speedup=search.retiming.speedup if chosen and search.retiming else speedup,
        code=code_for(chosen, survey, callable_name),
        trials=tuple(search.trials.values()),
        hardware=environment.hardware(machine),
        unit="token" if survey.generates else "call" if callable_name else "step",
        step=original.step if original else None,
        retiming=search.retiming,
        compiling=search.compiling(search.winner),
        checked=_checked(search) if search.trials else "",
        trains=survey.trains,
        skipped=search.skipped,
        unreached=tuple(unreached) if search.skipped else (),
        advice=tuple(each for each in search.advice if each.cause not in mended),
        models=tuple(dict.fromkeys(survey.model_classes)),
        of_script=callable_name is None,
        guarded=landlock.is_available(),
        out_of_budget=search.out_of_budget,
        interrupted=interrupted,
        findings=(findings.partly_checked(candidate="the faster version", parts=gaps),)
        * bool(gaps),
        environment=machine,
    )


def _checked(search: Investigation) -> str:
    assert search.original
    steps, survey = search.original.steps, search.survey
    if survey.generates:
        tokens = plural(len(search.original.tokens), "token")
        return f"the logits for the original's first {tokens}; left to choose, tokens may part"
    words = {
        Quantity.BATCH: "batches",
        Quantity.RESULT: "outputs, losses" if survey.is_script and survey.trains else "outputs",
        Quantity.GRADIENT: "gradients",
        Quantity.UPDATE: "updates of the weights",
        Quantity.STATE: "buffers and counters",
    }
    seen = {kind for step in steps for kind, _ in step}
    what = ", ".join(word for kind, word in words.items() if kind in seen)
    where = f"the first {plural(len(steps), 'step')}"
    if not survey.is_script:
        where = (
            f"{plural(len(steps), 'call')} on {'new' if search.new_values else 'the given'} values"
        )
    return f"{what}, in {where}" + ", with dropout and without" * survey.has_dropout


def _gaps(search: Investigation) -> list[str]:
    assert search.original
    gaps, ruling = [], search.rulings.get(search.winner)
    if ruling is None:
        gaps.append("the sharper check without dropout was not reached")
    elif ruling.dull:
        how = "so far that only the size was compared"
        gaps.append(f"rounding alone moves {_some(list(ruling.dull))} {how}")
    if search.original.unreadable:
        gaps.append(f"{_some(search.original.unreadable)} cannot be read as numbers")
    if not search.new_values:
        gaps.append("new values were not tried, as the original refuses them")
    return gaps


def _some(names: list[str]) -> str:
    if len(names) <= _MOST_NAMED:
        return " and ".join(names)
    return f"{names[0]} and {len(names) - 1} more"
