"""The figures of `watch`, `truelap run` and `tune_loader`."""

from collections.abc import Iterator, Mapping

from truelap.core.units import duration, number, plural, sentence
from truelap.features.loaders import view as tuning_report
from truelap.features.loaders.result import Trial, Tuning
from truelap.features.training import view as run_report
from truelap.features.training.result import Run
from truelap.render import timeline_chart
from truelap.render.blocks import (
    BLUE,
    GREEN,
    GREY,
    MOST_LANES,
    ORANGE,
    Axis,
    Block,
    Code,
    Dot,
    Headlines,
    Lane,
    Lanes,
    Plot,
    Series,
    bar,
    estimate_bar,
    first_of,
    stacked,
)
from truelap.render.grid import Grid, Row
from truelap.render.timeline_chart import PHASE_COLOURS

_MOST_STAGES = 10


def of_run(run: Run) -> Iterator[Block]:
    if run.ended:
        yield Grid("", "", [], [], [("ended", run.ended)])
    if run.step and run.step.mean:
        yield _headlines(run, run.step.mean)
        yield from _phases(run, run.step.mean)
        yield from _history(run)
    if run.timeline:
        yield timeline_chart.of_run(run.timeline)
    if run.lines:
        rows = [Row([run_report.line_text(line), duration(line.time)]) for line in run.lines]
        yield Grid("Slow lines", "", ["line", "a step"], rows)
    yield from _stages(run.stages)
    if run.laps:
        yield _laps(run)
    if run.apart:
        rows = [
            Row([name, number(apart.count), duration(apart.time)], run_report.where(apart))
            for name, apart in run.apart.items()
        ]
        yield Grid("Apart from the steady step", "", ["", "count", "in all"], rows)


def _headlines(run: Run, step: float) -> Headlines:
    figures = {f"a {run.unit}": duration(step)}
    if run.samples:
        figures["samples a second"] = number(round(run.samples / step, 1))
    if run.idle is not None:
        figures["GPU idle"] = f"{run.idle:.0%}"
    return Headlines(figures | {"steps seen": number(run.steps)})


def _phases(run: Run, step: float) -> Iterator[Block]:
    lanes = [Lane("on the host", duration(step), stacked(run.phases, PHASE_COLOURS))]
    on_gpu = run.device.phases if run.device else {}
    if on_gpu:
        total = duration(sum(on_gpu.values()))
        lanes.append(Lane("on the GPU", total, stacked(on_gpu, PHASE_COLOURS)))
    legend = {
        phase: PHASE_COLOURS.get(phase, GREY)
        for phase, time in run.phases.items()
        if time or on_gpu.get(phase)
    }
    caption = sentence("; ".join(run.methods.values()))
    yield Lanes("Where a steady step goes", Axis(), lanes, caption, legend)
    waits = run.device.waits if run.device else {}
    columns = {"GPU": on_gpu, "host waits": waits}
    columns = {name: times for name, times in columns.items() if any(times.values())}
    rows = [
        Row(
            [
                *(phase, duration(run.phases[phase]), f"{run.phases[phase] / step:.0%}"),
                *(duration(own[phase]) if own.get(phase) else "-" for own in columns.values()),
            ]
        )
        for phase in legend
    ]
    unseen = [(p, "not measured") for p in run.phases if run_report.is_unmeasured(run, p)]
    yield Grid("", "", ["", "host", "share", *columns], rows, unseen)


def _history(run: Run) -> Iterator[Plot]:
    length = min(map(len, run.history.values()), default=0)
    if length < 2:
        return
    floor, series = [0.0] * length, []
    for phase, times in run.history.items():
        top = [below + time for below, time in zip(floor, times, strict=False)]
        dots = [
            Dot((i + side) / length, top[i], (floor[i], top[i]))
            for i in range(length)
            for side in (0, 1)
        ]
        series += [Series(phase, dots, PHASE_COLOURS.get(phase, GREY), "area")] * any(times)
        floor = top
    caption = f"The host's time for a step, in {length} successive stretches."
    x = Axis("from the first steady step to the last", "%")
    yield Plot("Phases over the steps", x, Axis(), series, caption, wide=True)


def _stages(stages: Mapping[str, float]) -> Iterator[Lanes]:
    if not (total := sum(stages.values())):
        return
    shown = dict(list(stages.items())[:_MOST_STAGES])
    if len(stages) > len(shown):
        shown[f"{len(stages) - len(shown)} more"] = max(0.0, total - sum(shown.values()))
    lanes = [
        bar(n, time, ORANGE, f"{duration(time)}, {time / total:.0%}") for n, time in shown.items()
    ]
    yield Lanes(f"Loading a sample takes {duration(total)}", Axis(), lanes)


def _laps(run: Run) -> Lanes:
    lanes = []
    for name in run_report.longest_laps(run)[:MOST_LANES]:
        lanes.append(estimate_bar(name, run.laps[name], BLUE))
        if name in run.device_laps:
            lanes.append(estimate_bar(f"{name}, on the GPU", run.device_laps[name], GREEN))
    caption = "Medians, with 95% intervals." + first_of(len(run.laps), MOST_LANES, "laps")
    return Lanes("Laps", Axis(), lanes, caption)


def of_tuning(tuning: Tuning) -> Iterator[Block]:
    if tuning.winner:
        yield Code("To paste", tuning_report.to_paste(tuning))
    if timed := [trial for trial in tuning.trials if trial.step]:
        yield _workers(tuning)
        colours = {"waiting for data": ORANGE, "compute": BLUE, "starting epochs": GREY}
        lanes = []
        for trial in timed[:MOST_LANES]:
            wait, compute, step = trial.wait or 0.0, trial.compute or 0.0, trial.step or 0.0
            parts = zip(colours, (wait, compute, max(0.0, step - wait - compute)), strict=True)
            lanes.append(
                Lane(_settings(trial, tuning), duration(step), stacked(dict(parts), colours))
            )
        caption = first_of(len(timed), MOST_LANES, "trials")
        yield Lanes("Each trial's step", Axis(), lanes, caption, colours)
    yield from _stages(tuning.stages)
    yield tuning_report.trials(tuning)


def _settings(trial: Trial, tuning: Tuning) -> str:
    marks = {
        f"{trial.prefetch_factor} ahead": trial.prefetch_factor not in (None, 2),
        plural(trial.threads, "thread"): trial.threads != tuning.own.threads,
        "pinned": trial.pin_memory,
        "persistent": trial.persistent_workers,
        "as given": trial.settings == tuning.own,
        "again": trial.repeat,
    }
    return ", ".join([plural(trial.num_workers, "worker"), *filter(marks.get, marks)])


def _workers(tuning: Tuning) -> Plot:
    dots = {
        trial: Dot(trial.num_workers, trial.step, note=duration(trial.step))
        for trial in tuning.trials
        if trial.step
    }
    best = {dot.x: dot for dot in sorted(dots.values(), key=lambda dot: -dot.y)}
    ends = min(best), max(best)
    floor = [Dot(x, tuning.floor) for x in ends] if tuning.floor else []
    series = [
        Series("with a cached batch", floor, GREY, "guide"),
        Series("", sorted(best.values()), BLUE, "line"),
        Series("trials", list(dots.values()), BLUE, "dots"),
        Series("chosen", [dots[trial] for trial in dots if trial == tuning.winner], GREEN, "rings"),
    ]
    axes = Axis("workers", "#", from_zero=False), Axis(scale="either")
    return Plot("A step, by the number of workers", *axes, series, wide=True)
