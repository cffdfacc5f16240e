"""The view of `tune_loader`."""

import math
from collections.abc import Iterator
from dataclasses import asdict

from truelap.core.units import amount, duration, duration_or_dash, plural, times
from truelap.features.loaders.result import Trial, Tuning
from truelap.features.training.view import stages_table
from truelap.render.blocks import Block, Chart, Charts, Code, Facts, Report, Row, Table, stacked
from truelap.render.plots import MOST_BARS, Axis, Colour, Dot, Plot, Series, only_some
from truelap.render.spreadsheet import Record, mean_records
from truelap.results import findings
from truelap.results.base import View, nothing

_HEADER = ("prefetch", "threads", "step", "wait", "compute", "start-up", "memory")
_COLUMNS = {"step": "mean_s", "batches": "samples", "error": "method", "memory": "memory_bytes"}
_COLUMNS |= {figure: f"{figure}_s" for figure in ("wait", "compute", "queued", "startup")}
_CLEAR_SPEED_UP = 1.05  # times as fast; a smaller gain is within the noise of short trials
_NEAR_THE_FLOOR = 1.15  # times the step with a cached batch: little is left to gain
_WORTH_FIXING = 0.25  # of a step lost to loading, for a stage to be worth making cheaper


def report(tuning: Tuning) -> Report:
    setting = f"{tuning.hardware}, {plural(len(tuning.trials), 'trial')}"
    return Report(tuning.name, setting, conclusion(tuning), _blocks(tuning))


def _blocks(tuning: Tuning) -> Iterator[Block]:
    yield Charts(_charts(tuning))
    yield Table("Trials", [_row(trial, tuning) for trial in tuning.trials], _HEADER)
    yield stages_table(tuning.stages)
    floor = tuning.floor and f"{duration(tuning.floor)} a step with a cached batch (no loading)"
    yield Facts([("floor", floor or None), ("method", "; ".join(tuning.methods.values()))])
    if tuning.winner:
        threads = f"torch.set_num_threads({tuning.threads})"
        arguments = ", ".join(f"{name}={value}" for name, value in tuning.best.items())
        lines = [threads] if tuning.threads != tuning.own.threads else []
        yield Code("To paste", [*lines, f"DataLoader(..., {arguments})"])


def _row(trial: Trial, tuning: Tuning) -> Row:
    settings = trial.prefetch_factor or "-", trial.threads
    times = map(duration_or_dash, (trial.step, trial.wait, trial.compute, trial.startup))
    cells = [*map(str, settings), *times, amount(trial.memory, "B") if trial.memory else "-"]
    failure = [f"failed: {trial.error}"] if trial.error else []
    note = ", ".join([*_marks(trial, tuning), *failure])
    return Row(plural(trial.num_workers, "worker"), cells, note)


def _marks(trial: Trial, tuning: Tuning) -> list[str]:
    marks = {
        "pinned": trial.pin_memory,
        "persistent": trial.persistent_workers,
        "your settings": trial.settings == tuning.own,
        "best": trial == tuning.winner,
        "re-measured": trial.repeat,
    }
    return list(filter(marks.get, marks))


def conclusion(tuning: Tuning) -> str:
    winner = tuning.winner
    if not winner or not winner.step:
        repeats = findings.duplicate_samples.among(tuning.findings)
        why = "each one repeats samples or failed" if repeats else "each one failed at least once"
        return f"No setting can be recommended: {why}."
    workers, step = plural(winner.num_workers, "worker"), duration(winner.step)
    if tuning.out_of_budget:
        best = f"the best so far is {workers}, at {step} a step"
        return f"Inconclusive: the budget ran out, so raise it; {best}."
    best = f"Best with {workers}: a step takes {step}"
    steps = [trial.step for trial in tuning.trials if trial.settings == tuning.own and trial.step]
    if winner.settings == tuning.own:
        best = f"Keep the settings: a step takes {step}"
    elif findings.duplicate_samples.among(tuning.findings):
        best += ", and more workers would repeat samples"
    elif steps and (gain := min(steps) / winner.step) >= _CLEAR_SPEED_UP:
        best += f", {times(gain)} as fast as with your settings"
    elif steps:
        best += ", about the same as with your settings"
    if not tuning.floor:
        return f"{best}."
    if winner.step <= _NEAR_THE_FLOOR * tuning.floor:
        return f"{best}; the loader then costs next to nothing."
    slowest = f", so make {next(iter(tuning.stages))} cheaper" if tuning.stages else ""
    loading = math.inf if tuning.batch is None else tuning.batch / max(1, winner.num_workers)
    if loading < (winner.step - tuning.floor) / 2:
        slowest = "; the stages explain little of it, so check the sampler or try larger batches"
    waits = (winner.wait or 0) + max(0.0, (winner.compute or 0) - tuning.floor)
    advice = slowest if waits > _WORTH_FIXING * winner.step else ""
    slowdown = times(winner.step / tuning.floor)
    return f"{best}; that is {slowdown} the step with a cached batch{advice}."


def _charts(tuning: Tuning) -> Iterator[Chart]:
    if not (timed := [trial for trial in tuning.trials if trial.step]):
        return
    yield _plot_by_workers(tuning)
    colours = {"waiting for data": Colour.ORANGE, "compute": Colour.BLUE}
    colours["starting epochs"] = Colour.GREY
    rows = []
    for trial in timed[:MOST_BARS]:
        wait, compute, step = trial.wait or 0.0, trial.compute or 0.0, trial.step or 0.0
        parts = dict(zip(colours, (wait, compute, max(0.0, step - wait - compute)), strict=True))
        name, marks = plural(trial.num_workers, "worker"), _marks(trial, tuning)
        rows.append(Row(name, [duration(step)], ", ".join(marks), stacked(parts, colours)))
    caption = only_some(len(timed), MOST_BARS, "trials")
    yield Table("Each trial's step", rows, caption=caption, legend=colours)


def _plot_by_workers(tuning: Tuning) -> Plot:
    dots = {
        trial: Dot(trial.num_workers, trial.step, note=duration(trial.step))
        for trial in tuning.trials
        if trial.step
    }
    best = {dot.x: dot for dot in sorted(dots.values(), key=lambda dot: -dot.y)}
    ends = min(best), max(best)
    floor = [Dot(x, tuning.floor) for x in ends] if tuning.floor else []
    chosen = [dot for trial, dot in dots.items() if trial == tuning.winner]
    series = [
        Series("with a cached batch", floor, Colour.GREY, "guide"),
        Series("", sorted(best.values()), Colour.BLUE, "line"),
        Series("trials", list(dots.values()), Colour.BLUE, "dots"),
        Series("chosen", chosen, Colour.GREEN, "rings"),
    ]
    axes = Axis("workers", "#", from_zero=False), Axis(scale="either")
    return Plot("A step, by the number of workers", *axes, series, wide=True)


def records(tuning: Tuning) -> Iterator[Record]:
    for trial in tuning.trials:
        own = {_COLUMNS.get(key, key): value for key, value in asdict(trial).items()}
        best = "best" if trial == tuning.winner else ""
        yield {"clock": "step", "hardware": tuning.hardware, "verdict": best, **own}
    yield {"clock": "floor", "mean_s": tuning.floor}
    yield from mean_records("stage", tuning.stages)


VIEW = View(report, records, benchmarks=nothing)
