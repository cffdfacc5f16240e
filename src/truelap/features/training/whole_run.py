"""Sharing out a run's time after start-up among its causes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from truelap.features.training import slow_lines
from truelap.features.training.result import RECURRING, SLOWER_STEPS, Aside, Run
from truelap.features.training.steady import SortedSteps, count, total_time
from truelap.features.training.verdict import CAUSE_OF, MODEL, Ledger, ranked
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.results.verdicts import Bound
from truelap.watching.journal import AFTER_MODEL, BACKWARD, EVALUATION, FORWARD, PHASES, StepSums

_WORTH_A_FINDING = 0.15  # of the run, for a line outside the steady steps
_SHORTEST_LOSS = 0.1  # seconds in all, likewise; a hiccup of the host can take less
_WAITS_THERE = 0.05  # of a step; with longer waits for the GPU, a stall may be one of them


def split(
    rows: Sequence[StepSums], named: Collection[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """The rows' host seconds by phase without the `named` overheads, and those by name."""
    phases = [sum(row.sums[column] for row in rows) for column in range(len(PHASES))]
    overheads = defaultdict[str, float](float)
    for row in rows:
        for (name, phase), (seconds, _) in row.overheads.items():
            # An estimate is booked to forward, but is of the backward pass too.
            for column in (phase, *[BACKWARD] * (phase == FORWARD)) if name in named else ():
                taken = min(seconds, phases[column])
                phases[column], seconds = phases[column] - taken, seconds - taken
                overheads[name] += taken
    return dict(zip(PHASES, phases, strict=True)), overheads


def with_causes(
    run: Run, found: SortedSteps, steady: Sequence[StepSums], named: Collection[str], ledger: Ledger
) -> Run:
    """The run with its causes and its verdict. `ledger` has a steady step, overheads included."""
    steps = count(steady)
    whole, (usual, overheads) = split(steady, ())[0], split(steady, named)
    outside = {
        name: _beyond_steady(run, name, rows, named, {p: t / steps for p, t in usual.items()})
        for name, rows in found.apart.items()
        if name in RECURRING
    }
    # Only an overhead that comes again and again makes the warm-up worth mending.
    outside[Aside.WARM_UP] = split(found.apart.get(Aside.WARM_UP, ()), named)[1]
    ledger = ledger._replace(
        phases={p: max(0.0, t - (whole[p] - usual[p]) / steps) for p, t in ledger.phases.items()},
        overheads={name: seconds / steps for name, seconds in overheads.items()},
        outside=outside,
    )
    causes = ranked(run, ledger)
    run = replace(run, causes=causes, verdict=causes[0].verdict, gain=causes[0].gain)
    return replace(run, findings=(*run.findings, *_about_lines(run, found, ledger)))


def _beyond_steady(
    run: Run,
    name: str,
    rows: Sequence[StepSums],
    named: Collection[str],
    usual: Mapping[str, float],
) -> dict[str, float]:
    """What a group of steps takes beyond as many steady ones, by cause."""
    phases, overheads = split(rows, named)
    steps = count(rows) if name in SLOWER_STEPS else 0
    more = {phase: max(0.0, time - steps * usual[phase]) for phase, time in phases.items()}
    excess = max(0.0, run.excess(name, run.step.mean if run.step else 0.0))
    if run.device:
        on_host = 0.0 if _may_wait_in_other(run, name) else more["other"]
        if rows[0].kind == EVALUATION:
            on_host = min(more["other"], sum(row.sums[AFTER_MODEL] for row in rows))
        # The host's other time is a wait for the GPU, and so is what its clock lacks.
        more |= dict.fromkeys((*MODEL, "transfer"), 0.0) | {"other": on_host}
        more["forward"] = max(0.0, excess - sum(more.values()) - sum(overheads.values()))
    parts = dict(overheads)
    for phase, time in more.items():
        parts[CAUSE_OF[phase]] = parts.get(CAUSE_OF[phase], 0.0) + time
    scale = excess / (sum(parts.values()) or 1)
    return {cause: time * scale for cause, time in parts.items()}


def _may_wait_in_other(run: Run, name: str) -> bool:
    if name == Aside.BETWEEN_EPOCHS or not (run.device and run.step):
        return False
    if line := run.apart[name].line:
        return any(known.waits and known.place == line for known in run.lines)
    return run.device.waits.get("other", run.step.mean) > _WAITS_THERE * run.step.mean


def _about_lines(run: Run, found: SortedSteps, ledger: Ledger) -> Iterator[Finding]:
    total = ledger.total(run)
    for name, causes in ledger.outside.items():
        rows, on_host = found.apart.get(name, ()), causes.get(Bound.HOST, 0.0)
        line, share = slow_lines.hottest_in_other(rows)
        time = min(on_host, share * total_time(rows))
        if line and count(rows) > 1 and time >= max(_WORTH_A_FINDING * total, _SHORTEST_LOSS):
            yield findings.slow_line(
                line=line.place,
                inside=line.inside,
                phase="other",
                waits=False,
                time=time / run.steps,
                share=time / total,
                gpu_idle=None,
                outside=name,
            )
