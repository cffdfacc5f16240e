"""The view of `watch` and `truelap run`."""

from collections import defaultdict
from collections.abc import Iterator

from truelap.core.estimate import Estimate, interval_text, median_text
from truelap.core.units import amount, duration, duration_or_dash, number, percent, plural
from truelap.features.training.all_steps import with_stalls
from truelap.features.training.closing import conclusion, longest_laps
from truelap.features.training.result import (
    BATCH,
    START_UP,
    TRAINING_STEP,
    Apart,
    Generation,
    Line,
    Run,
)
from truelap.features.training.verdict import MODEL
from truelap.render import timeline_chart
from truelap.render.blocks import Block, Chart, Charts, Facts, Headlines, Report, Row, Table, bar
from truelap.render.perfetto import NamedTimeline
from truelap.render.plots import Axis, Colour, Dot, Plot, Series
from truelap.render.spreadsheet import Record, clock_record, mean_records
from truelap.render.text import shortened
from truelap.render.timeline_chart import PHASE_COLOURS
from truelap.results.base import Benchmark, View
from truelap.results.benchmarks import benchmark_of
from truelap.results.verdicts import Bound

_MOST_STAGES = 6  # rows; the rest are summed in one
_MOST_KERNELS = 5  # rows, for the longest ones; a profile has them all
_LONGEST_NAME = 50  # characters of a kernel's name that fit beside its figures
_MOST_PHASES = 4  # columns in the table of segments, for the longest ones
_MOST_SEGMENTS = 8  # rows; a creep has many, of which the first and the last tell enough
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
    yield _segments(run)
    yield Facts(list(_generation(run.generation)) if run.generation else [])
    yield Charts(_charts(run))
    slow_lines = [(duration(line.time), _line_text(line)) for line in run.lines]
    yield Facts(slow_lines, "Slow lines, with their time in a step")
    yield stages_table(run.stages, run.workers)
    yield _laps(run)
    yield _whole_run(run)
    yield Facts(
        [
            ("remedies", ", ".join(run.remedies)),
            ("method", "; ".join(run.methods.values())),
            (
                "ended",
                f"not by {run.created[11:19]} UTC, when this was saved"
                if run.running
                else run.ended,
            ),
        ]
    )
    yield Facts([("next", _way_to_profile(run))])


def _step(run: Run, step: Estimate) -> Iterator[Block]:
    device, mean = run.device, step.mean
    figures = {f"a {run.unit}": duration(mean)}
    text = f"{duration(mean)} on average; median {duration(step.median)} ({interval_text(step)})"
    if len(run.segments) > 1:
        quickest, slowest = (pick(each.step for each in run.segments) for pick in (min, max))
        text = (
            f"{duration(quickest)} to {duration(slowest)}, by segment; {duration(mean)} on average"
        )
    if run.samples and mean:
        figures["samples a second"] = rate = number(round(run.samples / mean, 1))
        text += f", {rate} samples/s"
    busy = None
    if device and device.busy is not None and run.idle is not None:
        figures["GPU idle"] = idle = f"{run.idle:.0%}"
        launches = plural(round(device.launches or 0), "launch")
        busy = f"{duration(device.busy)}; idle {idle}, {launches}"
    memory = None
    if run.peak_memory:
        figures["peak GPU memory"] = peak = amount(run.peak_memory, "B")
        memory = f"{peak} in PyTorch's tensors, since the process began"
    yield Charts([Headlines(figures | {"steps seen": number(run.steps)})])
    yield Facts([("step", text)])
    yield _phases(run, mean)
    yield Facts([("GPU busy", busy), ("peak memory", memory)])
    yield _kernels(run, mean)


def _segments(run: Run) -> Table:
    segments = run.segments if len(run.segments) > 1 else ()
    totals = {
        phase: max((s.phases.get(phase, 0.0) / (s.step or 1) for s in segments), default=0)
        for phase in run.phases
    }
    shown = sorted(totals, key=totals.__getitem__)[-_MOST_PHASES:]
    phases = [phase for phase in totals if phase in shown and totals[phase] > _NEGLIGIBLE]
    rows, has_settings = [], len({segment.workers for segment in segments}) > 1
    has_batches = len({round(segment.samples or 0) for segment in segments}) > 1
    for segment in segments:
        name = f"steps {segment.first_step:,} to {segment.first_step + segment.steps - 1:,}"
        cells = [duration(segment.step), *(duration(segment.phases.get(p, 0.0)) for p in phases)]
        note = plural(segment.workers, "worker") if has_settings else ""
        if has_batches and segment.samples and segment.step:
            rate = f"{number(round(segment.samples / segment.step, 0))} samples/s"
            note = ", ".join(filter(None, (note, f"batches of {segment.samples:.3g}", rate)))
        rows.append(Row(name, cells, "the host's speed changed" if segment.host_changed else note))
    if len(rows) > _MOST_SEGMENTS:
        few = _MOST_SEGMENTS // 2
        rows[few : 1 - few] = [Row(f"{len(rows) - 2 * few + 1} more")]
    return Table("Segments", rows, ["step", *phases])


def _generation(made: Generation) -> Iterator[tuple[str, str]]:
    cold = ", with start-up" if made.prompts == 1 else ""
    counts = f"{plural(made.prompts, 'prompt')}, {plural(made.tokens, 'token')}"
    yield "first token", f"{duration(made.first_token)}{cold} ({counts})"
    rate = f"{number(round(made.tokens_per_second, 1))} tokens/s"
    yield "each token", f"{duration(made.per_token)}, {rate}"
    if made.bytes_per_second:
        text = f"decoding reads the weights at {amount(made.bytes_per_second, 'B/s')}"
        share = made.bandwidth_share
        yield "bandwidth", text + (f", {percent(share)} of what this GPU reaches" if share else "")


def _whole_run(run: Run) -> Table:
    """Each second in one row. What comes only once has no share."""
    groups = {name: apart for name, apart in run.apart.items() if name in START_UP}
    groups |= ({"steady steps": run.steady} if run.steady else {}) | run.apart
    if run.after_loop:
        groups["after the loop"] = Apart(1, run.after_loop)
    # The warm-up counts if it has a cause that comes again and again, such as recompiling.
    once = {*START_UP, "after the loop"} - {cause.outside for cause in run.causes}
    total = sum(apart.time for name, apart in groups.items() if name not in once)
    rows = []
    for name, apart in groups.items():
        share = "-" if name in once or not total else f"{apart.time / total:.0%}"
        cells = [number(apart.count), duration(apart.time), *([share] if run.steady else [])]
        rows.append(Row(name, cells, _where(apart)))
    if not run.steady:  # a file from the first release
        return Table("Outside the steady steps", rows, ["count", "total"])
    return Table(
        "The whole run",
        rows,
        ["count", "total", "share"],
        caption="Shares leave out what comes only once.",
    )


def _kernels(run: Run, step: float) -> Table:
    rows = []
    for kernel in run.kernels[:_MOST_KERNELS]:
        share = min(1.0, kernel.time / step) if step else 0
        cells = number(kernel.count), duration(kernel.time), f"{share:.0%}"
        colour = Colour.PINK if kernel.kind == "transfer" else Colour.GREEN
        rows.append(bar(shortened(kernel.name, _LONGEST_NAME), kernel.time, colour, *cells))
    header, caption = ["count", "time", "share"], "In a step, from the steps that were traced."
    return Table("Top kernels, in a step", rows, header, Axis(spans=[step]), caption)


def _way_to_profile(run: Run) -> str | None:
    """How to look into forward, backward and the optimizer, if they are the limit."""
    in_model = run.verdict in (Bound.COMPUTE, Bound.LAUNCH)
    if run.device and run.verdict in (Bound.DEVICE, Bound.SYNC):
        work = run.device.phases
        in_model = 2 * sum(work.get(phase, 0.0) for phase in MODEL) > sum(work.values())
    if not in_model or run.unit == BATCH:
        return None
    way = "truelap profile SCRIPT" if run.of_script else "truelap.profile(step)"
    return f"`{way}` splits the model's time by module, operator and line"


def _phases(run: Run, step: float) -> Table:
    on_gpu, waits = (run.device.phases, run.device.waits) if run.device else ({}, {})
    waits = {phase: time for phase, time in waits.items() if time > _NEGLIGIBLE * step}
    columns = {name: column for name, column in (("GPU", on_gpu), ("host waits", waits)) if column}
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
    for phase, seconds in (pair for pair in run.history.items() if any(pair[1])):
        top = [below + time for below, time in zip(floor, seconds, strict=False)]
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
        seconds = run.device.phases | {"busy": run.device.busy}
        yield from (row | method for row in mean_records("GPU", seconds))
    by_name = defaultdict[str, float](float)
    for kernel in run.kernels:
        by_name[kernel.name] += kernel.time
    yield from mean_records("kernel", by_name)
    yield from mean_records("line", {line.place: line.time for line in run.lines})
    yield from mean_records("stage", run.stages)
    for clock, laps in (("lap", run.laps), ("GPU lap", run.device_laps)):
        yield from (clock_record(f"{clock}: {name}", time) for name, time in laps.items())
    for segment in run.segments if len(run.segments) > 1 else ():
        clock = f"segment from step {segment.first_step}"
        yield {"clock": clock, "samples": segment.steps, "mean_s": segment.step}
    if made := run.generation:
        yield from mean_records("token", {"first": made.first_token, "later": made.per_token})
    for name, apart in run.apart.items():
        yield {"clock": f"apart: {name}", "samples": apart.count, "total_s": apart.time}


def benchmarks(run: Run) -> Iterator[Benchmark]:
    if _job_of(run):  # a rank's times count through its job
        return
    failure = (
        f"it ended {run.ended}" if run.crashed else "it had not ended" if run.running else None
    )
    if run.step or failure:
        clocks, whole = {"wall": run.step}, with_stalls(run, run.step)
        yield benchmark_of(run, run.name, run.hardware, clocks, failure=failure, with_stalls=whole)
    for lap, time in run.whole_laps().items():
        yield benchmark_of(run, f"{run.name}: {lap}", run.hardware, {"wall": time}, failure=failure)


def timelines(run: Run) -> Iterator[NamedTimeline]:
    if run.timeline:
        name = f"{run.name}, rank {run.rank.number}" if run.rank and _job_of(run) else run.name
        yield NamedTimeline(name, run.timeline, _job_of(run) or id(run))


def _job_of(run: Run) -> tuple[str, int] | None:
    return (run.rank.job, run.rank.size) if run.rank and run.rank.size > 1 else None


def records(run: Run) -> Iterator[Record]:
    return ({"hardware": run.hardware, "verdict": run.verdict, **row} for row in _records(run))


VIEW = View(report, records, benchmarks, timelines, part_of=_job_of)
