"""The view of `optimize`."""

from collections.abc import Iterator

from truelap.core.estimate import Estimate
from truelap.core.units import (
    amount,
    duration,
    duration_or_dash,
    plural,
    times,
)
from truelap.features.optimization.result import Optimization, RemedyTrial
from truelap.render.blocks import Block, Charts, Code, Facts, Report, Row, Table, bar
from truelap.render.plots import MOST_BARS, Colour, only_some
from truelap.render.spreadsheet import Record
from truelap.results.base import View, nothing


def report(found: Optimization) -> Report:
    setting = f"{found.hardware}, {plural(len(found.trials), 'trial')}"
    return Report(found.name, setting, conclusion(found), _blocks(found))


def _blocks(found: Optimization) -> Iterator[Block]:
    if found.step is None:
        return
    yield Charts(_charts(found))
    yield Table("Trials", list(_rows(found)), (f"a {found.unit}", "speed-up"))
    yield Facts(list(_facts(found)))
    edits = [
        (
            each.cause,
            f"{each.edit}{f' ({each.place})' if each.place else ''}. That could make the "
            f"original at most {times(each.gain)} as fast.",
        )
        for each in found.advice
    ]
    yield Facts(edits, "What only an edit can mend")
    if found.code:
        yield Code("To paste, before the first step", found.code.splitlines())


def _rows(found: Optimization) -> Iterator[Row]:
    """Each trial is named by how it differs from the nearest earlier one."""
    yield Row("as written", [duration_or_dash(found.step), ""])
    earlier = [RemedyTrial((), None, True, "")]
    for number, trial in enumerate(found.trials, 1):
        own = set(trial.remedies)
        base = min(range(number), key=lambda n: (len(own ^ set(earlier[n].remedies)), -n))
        added = [f"+ {name}" for name in trial.remedies if name not in earlier[base].remedies]
        dropped = [f"- {name}" for name in earlier[base].remedies if name not in own]
        name = " ".join([f"{number}:", *[str(base)] * bool(base), *added, *dropped])
        cells = duration_or_dash(trial.step), _ratio(trial.speedup) if trial.speedup else "-"
        is_best = trial.ok and trial.remedies == found.remedies
        lead = (
            "BEST, " if is_best else "" if trial.ok else "refused: " if trial.step else "failed: "
        )
        yield Row(name, cells, lead + trial.reason)
        earlier.append(trial)


def _facts(found: Optimization) -> Iterator[tuple[str, str | None]]:
    if found.unreached:
        why = "the search was interrupted" if found.interrupted else "the budget was too small"
        yield "not tried", f"{', '.join(found.unreached)}, as {why}"
    tried = {frozenset(trial.remedies) for trial in found.trials} | {frozenset[str]()}
    # A remedy was shown if two trials differ by just that one, or by that one and its rival.
    changes = {new - old for new in tried for old in tried if len(old - new) <= 1}
    untested = [name for name in found.remedies if {name} not in changes]
    if untested:
        yield "not shown", f"the gain of {', '.join(untested)}: tried only with others"
    if (again := found.retiming) and found.remedies:
        pairs = plural(len(again.speedup.samples), "pair")
        change = f"{duration(again.before.median)} became {duration(again.after.median)}"
        yield "timed again", f"{change}, in {pairs} of new processes"
        if again.memory_before and again.memory_after:
            sizes = amount(again.memory_before, "B"), amount(again.memory_after, "B")
            yield "peak memory", f"{sizes[0]} became {sizes[1]}"
    if found.repaid_after:
        steps = plural(found.repaid_after, found.unit)
        yield "compiling", f"took {duration(found.compiling)}, which is repaid after {steps}"
    if found.checked:
        caveat = ". A few steps do not prove a whole training." * found.trains
        yield "checked", found.checked + caveat
    others = "" if found.guarded else ", and write through other programs and compiled libraries"
    yield "your files", f"trials wrote to private copies, but could still use the network{others}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else times(ratio)


def _interval(speedup: Estimate) -> str:
    return f"{_ratio(speedup.low)[:-1]} to {_ratio(speedup.high)}"


def conclusion(found: Optimization) -> str:
    lead = "Interrupted. " * found.interrupted
    if found.remedies:
        speedup, remedies = found.speedup, ", ".join(found.remedies)
        interval = _interval(speedup) if found.retiming else "from one run"
        how = (
            "use `.fn`" if not found.of_script else "save a plan with -o for `truelap run --apply`"
        )
        claim = f"{_ratio(speedup.median)} as fast ({interval}) with {remedies}"
        return f"{lead}{claim}. Paste the lines above, or {how}."
    if again := found.retiming:
        interval = _interval(again.speedup)
        more = " A larger budget would time it further." * found.out_of_budget
        best = f"the best version was {_ratio(again.speedup.median)} as fast ({interval})"
        if again.speedup.high < 1:
            return f"{lead}Nothing helped: timed again, {best}, and so slower than the original."
        return f"{lead}Nothing clearly helped: timed again, {best}.{more}"
    if not found.trials and found.interrupted:
        return "Interrupted before any remedy was tried."
    if not found.trials and found.out_of_budget:
        return (
            "Inconclusive: the budget is too small to try a remedy and time it again, so raise it."
        )
    if not found.trials:
        return "Nothing helped: no remedy applies to this program."
    if not any(trial.ok for trial in found.trials):
        return f"{lead}Nothing helped: every version failed, or did not pass the checks."
    within = " so far" if found.interrupted else " within the budget" * found.out_of_budget
    return f"{lead}Nothing helped{within}: no version was both right and clearly faster."


def _charts(found: Optimization) -> Iterator[Table]:
    legend = {"the best": Colour.GREEN, "passed": Colour.BLUE, "refused": Colour.ORANGE}
    rows, timed = [bar("as written", found.step or 0.0, Colour.GREY)], []
    for trial in (trial for trial in found.trials if trial.step):
        kind = (
            "the best" if trial.remedies == found.remedies else "passed" if trial.ok else "refused"
        )
        timed.append(bar(", ".join(trial.remedies), trial.step or 0.0, legend[kind]))
    if timed:
        caption = only_some(len(timed), MOST_BARS, "trials")
        yield Table(f"A {found.unit}", rows + timed[:MOST_BARS], caption=caption, legend=legend)


def records(found: Optimization) -> Iterator[Record]:
    shared = {"clock": found.unit, "hardware": found.hardware}
    yield {**shared, "remedies": "", "mean_s": found.step}
    for trial in found.trials:
        verdict = "best" if trial.remedies == found.remedies else "ok" if trial.ok else "failed"
        own = {"remedies": " ".join(trial.remedies), "mean_s": trial.step, "speedup": trial.speedup}
        yield {**shared, **own, "verdict": verdict, "method": trial.reason}


VIEW = View(report, records, benchmarks=nothing)
