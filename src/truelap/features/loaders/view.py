"""The report of `tune_loader`."""

import math
from collections.abc import Iterator

from truelap.core.units import amount, duration, plural, times
from truelap.features.loaders.result import Trial, Tuning
from truelap.features.training.view import stage_lines
from truelap.render.grid import Grid, Row, as_text
from truelap.render.layout import label, wrap

_HEADER = ("workers", "ahead", "threads", "step", "wait", "compute", "start-up", "memory")
_KEY = "ahead: prefetch_factor; P: pin_memory; K: persistent_workers; *: best"
_CLEARLY, _NEAR_THE_FLOOR, _WORTH_IT = 1.05, 1.15, 0.25


def title(tuning: Tuning) -> tuple[str, str]:
    return tuning.name, f"{tuning.hardware}, {plural(len(tuning.trials), 'trial')}"


def trials(tuning: Tuning) -> Grid:
    rows = [_row(trial, tuning) for trial in tuning.trials]
    return Grid("Trials", "", _HEADER, rows, [("key", _KEY)])


def to_paste(tuning: Tuning) -> list[str]:
    arguments = ", ".join(f"{name}={value}" for name, value in tuning.best.items())
    threads = [f"torch.set_num_threads({tuning.threads})"] * (tuning.threads != tuning.own.threads)
    return [*threads, f"DataLoader(..., {arguments})"]


def lines(tuning: Tuning) -> Iterator[str]:
    yield from as_text(trials(tuning))
    yield from wrap("  ", _KEY)
    if tuning.floor is not None:
        yield from wrap(label("floor"), f"{duration(tuning.floor)} a step with a cached batch")
    yield from stage_lines(tuning.stages)
    yield from wrap(label("method"), "; ".join(tuning.methods.values()))
    if tuning.winner:
        yield "  paste"
        for line in to_paste(tuning):
            yield from wrap("    ", line, 15)


def _row(trial: Trial, tuning: Tuning) -> Row:
    flags = "P" * trial.pin_memory + "K" * trial.persistent_workers
    marks = " again" * trial.repeat + " *" * (trial == tuning.winner)
    if trial.settings == tuning.own and not trial.repeat:
        marks = " yours" + marks
    figures = (trial.step, trial.wait, trial.compute, trial.startup)
    cells = [
        f"{trial.num_workers} {flags}".rstrip() + marks,
        str(trial.prefetch_factor or "-"),
        str(trial.threads),
        *("-" if figure is None else duration(figure) for figure in figures),
        amount(trial.memory, "B") if trial.memory else "-",
    ]
    return Row(cells, f"failed: {trial.error}" if trial.error else "")


def conclusion(tuning: Tuning) -> str:
    winner = tuning.winner
    if not winner or not winner.step:
        return "No setting can be recommended: each one failed at least once."
    best = f"Best with {plural(winner.num_workers, 'worker')}: a step takes {duration(winner.step)}"
    own = [trial for trial in tuning.trials if trial.settings == tuning.own]
    steps = [trial.step for trial in own if trial.step]
    if winner.settings == tuning.own:
        best = f"Keep the settings: a step takes {duration(winner.step)}"
    elif any(finding.code == "duplicate-samples" for finding in tuning.findings):
        best += ", and more would repeat samples"
    elif steps and (gain := min(steps) / winner.step) >= _CLEARLY:
        best += f", {times(gain)} as fast as with your settings"
    elif steps:
        best += ", about as with your settings"
    if "budget" in tuning.methods:
        return (
            f"Inconclusive: the budget ran out, so raise it; the best so far is "
            f"{plural(winner.num_workers, 'worker')}, at {duration(winner.step)} a step."
        )
    if not tuning.floor:
        return f"{best}."
    if winner.step <= _NEAR_THE_FLOOR * tuning.floor:
        return f"{best}; the loader then costs next to nothing."
    slowest = f", so make {next(iter(tuning.stages))} cheaper" if tuning.stages else ""
    loading = math.inf if tuning.batch is None else tuning.batch / max(1, winner.num_workers)
    if loading < (winner.step - tuning.floor) / 2:
        slowest = ", of which the stages explain little, so check the sampler or try larger batches"
    waits = (winner.wait or 0) + max(0.0, (winner.compute or 0) - tuning.floor)
    advice = slowest if waits > _WORTH_IT * winner.step else ""
    return f"{best}; that is {times(winner.step / tuning.floor)} the floor{advice}."
