"""The view of `watch` and `truelap run`."""

from collections.abc import Iterator

from truelap.core.estimate import Estimate, interval_text, median_text
from truelap.core.units import duration, duration_or_dash, number, plural
from truelap.features.training.conclusion import conclusion, longest_laps
from truelap.features.training.result import TRAINING_STEP, Apart, Line, Run
from truelap.render import timeline_chart
from truelap.render.blocks import Block, Chart, Charts, Facts, Headlines, Report, Row, Table, bar
from truelap.render.perfetto import NamedTimeline
from truelap.render.plots import Axis, Colour, Dot, Plot, Series
from truelap.render.spreadsheet import Record, clock_record, mean_records
from truelap.render.timeline_chart import PHASE_COLOURS
from truelap.results.base import Benchmark, View
from truelap.results.benchmarks import benchmark_of

_MOST_STAGES = 6  # rows; the rest are summed in one
_MOST_LAPS = 20  # rows, for the longest ones
_NEGLIGIBLE = 0.01  # of a step or of a sample; a smaller wait or stage gets no figure of its own


def report(run: Run) -> Report:
    counts = plural(run.steps, run.unit)
    if run.unit == TRAINING_STEP and run.updates != run.steps:
        counts += f", {plural(run.updates, 'update')}"
    rank = f", rank {run.rank.number} of {run.rank.size}" if run.rank and _job_of(run) else ""
    return Report(run.name + rank, f"{run.hardware}, {counts}", conclusion(run), _blocks(run))


def _blocks(run: Run) -> Iterator[Block]:
    if run.step:
        yield from _step(run, run.step)
    yield Charts(_charts(run))
    yield Facts(
        [(duration(line.time), _line_text(line)) for line in run.lines], "Slow lines, a step"
    )
    yield stages_table(run.stages, run.workers)
    yield _laps(run)
    rows = [
        Row(name, [number(apart.count), duration(apart.time)], _where(apart))
        for name, apart in run.apart.items()
    ]
    yield Table("Outside the steady steps", rows, ["count", "in all"])
    yield Facts([("method", "; ".join(run.methods.values())), ("ended", run.ended)])


def _step(run: Run, step: Estimate) -> Iterator[Block]:
    device, mean = run.device, step.mean
    figures = {f"a {run.unit}": duration(mean)}
    text = f"{duration(mean)} on average; median {duration(step.median)} ({interval_text(step)})"
    if run.samples and mean:
        figures["samples a second"] = rate = number(round(run.samples / mean, 1))
        text += f", {rate} samples/s"
    busy = None
    if device and device.busy is not None and run.idle is not None:
        figures["GPU idle"] = idle = f"{run.idle:.0%}"
        busy = (
            f"{duration(device.busy)}; idle {idle}, {plural(round(device.launches or 0), 'launch')}"
        )
    yield Charts([Headlines(figures | {"steps seen": number(run.steps)})])
    yield Facts([("step", text)])
    yield _phases(run, mean)
    yield Facts([("GPU busy", busy)])


def _phases(run: Run, step: float) -> Table:
    on_gpu, waits = (run.device.phases, run.device.waits) if run.device else ({}, {})
    waits = {phase: time for phase, time in waits.items() if time > _NEGLIGIBLE * step}
    columns = {name: times for name, times in (("GPU", on_gpu), ("host waits", waits)) if times}
    rows = []
    for phase, time in run.phases.items():
        if phase == "data" and not time and not run.has_loader:
            rows.append(Row(phase, ["not measured"]))
        elif time or on_gpu.get(phase) or phase == "data":
            cells = duration(time), f"{time / step if step else 0:.0%}"
            further = (duration_or_dash(own.get(phase) or None) for own in columns.values())
            rows.append(bar(phase, time, PHASE_COLOURS.get(phase, Colour.GREY), *cells, *further))
    caption = "Bars show the host's time."
    return Table("Phases", rows, ["host", "share", *columns], Axis(spans=[step]), caption)


def _line_text(line: Line) -> str:
    inside = f", in {line.inside}" if line.inside else ""
    return line.place + inside + (f", waiting for the GPU in {line.phase}" if line.waits else "")


def _where(apart: Apart) -> str:
    return apart.line or ("" if apart.phase in (None, "other") else f"mostly {apart.phase}")


def stages_table(stages: dict[str, float], workers: int | None = None) -> Table:
    total = sum(stages.values())
    shown = {n: t for n, t in list(stages.items())[:_MOST_STAGES] if t >= _NEGLIGIBLE * total}
    if len(stages) == len(shown) + 1:
        shown = stages
    elif len(stages) > len(shown):
        shown[f"{len(stages) - len(shown)} more"] = max(0.0, total - sum(shown.values()))
    rows = [
        bar(name, time, Colour.ORANGE, duration(time), f"{time / total:.0%}")
        for name, time in shown.items()
        if total
    ]
    title = f"Loading a sample, in {plural(workers, 'worker')}" if workers else "Loading a sample"
    return Table(title, rows, [duration(total)], Axis(spans=[total]))


def _laps(run: Run) -> Table:
    rows, longest, whole = [], set(longest_laps(run)[:_MOST_LAPS]), run.whole_laps()
    for name, lap in (pair for pair in run.laps.items() if pair[0] in longest):
        count = number(run.lap_counts.get(name, len(lap.samples)))
        on_gpu = [median_text(run.device_laps.get(name))] if run.device_laps else []
        cells = count, duration(lap.median), duration(lap.mean), *on_gpu
        rows.append(bar(name, whole[name].median, Colour.BLUE, *cells))
    rows += [Row(f"and {len(run.laps) - _MOST_LAPS} more")] if len(run.laps) > _MOST_LAPS else []
    header = ["count", "median", "mean", *(["on the GPU"] if run.device_laps else [])]
    return Table("Laps", rows, header, caption="Bars show medians.")


def _charts(run: Run) -> Iterator[Chart]:
    if run.timeline:
        yield timeline_chart.of_run(run.timeline)
    if (length := min(map(len, run.history.values()), default=0)) < 2:
        return
    floor, series = [0.0] * length, []
    for phase, times in (pair for pair in run.history.items() if any(pair[1])):
        top = [below + time for below, time in zip(floor, times, strict=False)]
        ends = ((i, (i + side) / length) for i in range(length) for side in (0, 1))
        dots = [Dot(x, top[i], (floor[i], top[i])) for i, x in ends]
        series.append(Series(phase, dots, PHASE_COLOURS.get(phase, Colour.GREY), "area"))
        floor = top
    caption = f"The host's time for a step, in {length} successive stretches."
    x = Axis("from the first steady step to the last", "%")
    yield Plot("Phases over the steps", x, Axis(), series, caption, wide=True)


def _records(run: Run) -> Iterator[dict[str, object]]:
    yield clock_record("step", run.step, run.methods.get("step", "no step was seen"))
    for row, phase in zip(mean_records("host", run.phases), run.phases, strict=True):
        yield row | {"method": run.methods.get(phase, "")}
    if run.device:
        method = {"method": run.methods.get("device", "")}
        times = run.device.phases | {"busy": run.device.busy}
        yield from (row | method for row in mean_records("GPU", times))
    yield from mean_records("line", {line.place: line.time for line in run.lines})
    yield from mean_records("stage", run.stages)
    for clock, laps in (("lap", run.laps), ("GPU lap", run.device_laps)):
        yield from (clock_record(f"{clock}: {name}", time) for name, time in laps.items())
    for name, apart in run.apart.items():
        yield {"clock": f"apart: {name}", "samples": apart.count, "total_s": apart.time}


def benchmarks(run: Run) -> Iterator[Benchmark]:
    if not _job_of(run):  # a rank's times count through its job
        times = {run.name: run.step} if run.step else {}
        times |= {f"{run.name}: {lap}": time for lap, time in run.whole_laps().items()}
        yield from (benchmark_of(run, name, run.hardware, {"wall": times[name]}) for name in times)


def timelines(run: Run) -> Iterator[NamedTimeline]:
    if run.timeline:
        name = f"{run.name}, rank {run.rank.number}" if run.rank and _job_of(run) else run.name
        yield NamedTimeline(name, run.timeline, _job_of(run) or id(run))


def _job_of(run: Run) -> tuple[str, int] | None:
    return (run.rank.job, run.rank.size) if run.rank and run.rank.size > 1 else None


def records(run: Run) -> Iterator[Record]:
    return ({"hardware": run.hardware, "verdict": run.verdict, **row} for row in _records(run))


VIEW = View(report, records, benchmarks, timelines, part_of=_job_of)
