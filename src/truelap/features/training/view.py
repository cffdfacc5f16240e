"""The view of `watch` and `truelap run`."""

from collections import defaultdict
from collections.abc import Iterator

from truelap.core.estimate import Estimate, interval_text, median_text
from truelap.core.units import amount, duration, duration_or_dash, number, plural, times
from truelap.features.training.result import (
    BATCH,
    RECURRING,
    TRAINING_STEP,
    Apart,
    Aside,
    Line,
    Run,
)
from truelap.features.training.verdict import MODEL, causes
from truelap.render import timeline_chart
from truelap.render.blocks import Block, Chart, Charts, Facts, Headlines, Report, Row, Table, bar
from truelap.render.perfetto import NamedTimeline
from truelap.render.plots import Axis, Colour, Dot, Plot, Series
from truelap.render.spreadsheet import Record, clock_record, mean_records
from truelap.render.text import shortened
from truelap.render.timeline_chart import PHASE_COLOURS
from truelap.results import findings
from truelap.results.base import Benchmark, View
from truelap.results.benchmarks import benchmark_of
from truelap.results.verdicts import Bound

_MOST_STAGES = 6  # rows; the rest are summed in one
_MOST_KERNELS = 5  # rows, for the longest ones; a profile has them all
_LONGEST_NAME = 50  # characters of a kernel's name that fit beside its figures
_MOST_LAPS = 20  # rows, for the longest ones
_NEGLIGIBLE = 0.01  # of a step or of a sample; a smaller wait or stage gets no figure of its own
_WORTH_SAYING = 0.25  # of a run's time, for something outside its steady steps to be named
_CURES = {
    Bound.DATA: "with no wait for data",
    Bound.HOST: "without any of that time",
    Bound.DEVICE: "with the GPU never idle",
    Bound.COMPUTE: "with a model that cost nothing",
    Bound.LAUNCH: "compiled or as a CUDA graph",
    Bound.SYNC: "without the waits",
}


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
    slow_lines = [(duration(line.time), _line_text(line)) for line in run.lines]
    yield Facts(slow_lines, "Slow lines, with their time in a step")
    yield stages_table(run.stages, run.workers)
    yield _laps(run)
    rows = [
        Row(name, [number(apart.count), duration(apart.time)], _where(apart))
        for name, apart in run.apart.items()
    ]
    yield Table("Outside the steady steps", rows, ["count", "total"])
    yield Facts([("method", "; ".join(run.methods.values())), ("ended", run.ended)])
    yield Facts([("next", _way_to_profile(run))])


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
    rows, longest, whole = [], set(_longest_laps(run)[:_MOST_LAPS]), run.whole_laps()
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


def conclusion(run: Run) -> str:
    if not run.step or not run.step.mean:
        sentence = "No steps were seen, so nothing is split into phases"
        if laps := _longest_laps(run):
            sentence += f"; the lap {laps[0]!r} takes {duration(run.whole_laps()[laps[0]].median)}"
        return f"{sentence}."
    step = run.step.mean
    sentence = f"{run.verdict.capitalize()}: {_cause(run, step)}"
    if run.verdict == Bound.DEVICE and findings.slow_precision.among(run.findings):
        sentence += "; its float32 matrix work uses no tensor cores, so try TF32"
    elif run.gain and run.gain >= 1.05:
        sentence += f"; {_CURES.get(run.verdict, 'without that')}, a step could be at most "
        sentence += f"{times(run.gain)} as fast"
    elif run.verdict == Bound.DEVICE and run.gain:
        sentence += "; only less work on the GPU will help"
    return sentence + _outside_steps(run, step) + "."


def _cause(run: Run, step: float) -> str:
    def of_step(time: float) -> str:
        return f"{duration(min(time, step))} of a {duration(step)} step"

    try:
        cost = causes(run.phases, run.device).get(run.verdict, 0.0)
    except KeyError:  # phases from a later release
        cost = 0.0
    device = run.device
    if run.verdict == Bound.DATA:
        return f"the loop waits {of_step(cost)} for data{_slow_stage(run)}"
    if run.verdict == Bound.HOST:
        line = next((line for line in run.lines if line.phase == "other" and not line.waits), None)
        place = line.location if line and line.time > cost / 2 else ""
        most = place and f", most in {place}"
        return f"{of_step(cost)} is spent outside the model and its loader{most}"
    if run.verdict == Bound.COMPUTE:
        return f"the model and its optimizer take {of_step(cost)}"
    if run.verdict == Bound.LAUNCH:
        return f"the GPU waits while the host spends {of_step(cost)} on launching work"
    if run.verdict == Bound.TRANSFER:
        copying = device.phases.get("transfer", 0.0) if device else 0.0
        return f"copies between host and GPU take {of_step(max(cost, copying))}"
    if run.verdict == Bound.COMMUNICATION:
        blocked = max(cost, device.exposed if device else 0.0)
        return f"communication, with any wait for other ranks, takes {of_step(blocked)}"
    if run.verdict == Bound.SYNC and device:
        return f"host and GPU take turns, and the host waits {of_step(sum(device.waits.values()))}"
    if run.verdict == Bound.DEVICE:
        busy = device and device.busy
        return f"the GPU is busy for {of_step(busy)}" if busy else "work queues up for the GPU"
    return f"a step takes {duration(step)}, but the GPU's own time is not known"


def _slow_stage(run: Run) -> str:
    if not run.stages_explain_wait:
        sending = " or at the cost of sending batches from the workers" if run.workers else ""
        return f", more than the loading stages explain, so look at the sampler{sending}"
    return f", whose slowest stage is {next(iter(run.stages))}" if run.stages else ""


def _longest_laps(run: Run) -> list[str]:
    return sorted(run.laps, key=lambda name: -run.laps[name].mean * run.lap_counts.get(name, 1))


def _outside_steps(run: Run, step: float) -> str:
    """A clause about what takes much of the run outside its steady steps, such as validation."""
    recurring = (name for name in run.apart if name in (Aside.WARM_UP, *RECURRING))
    extra = {name: run.excess(name, step) for name in recurring if run.apart[name].count > 1}
    total = step * run.steps + sum(max(0.0, time) for time in extra.values())
    name = max(extra, key=extra.__getitem__, default=None)
    if name is None or not extra[name] > _WORTH_SAYING * total > 0:
        return ""
    restarts = name == Aside.EPOCH_STARTS and run.workers
    advice = ", so check that persistent_workers is set" if restarts else ""
    share = extra[name] / total
    return f'; also, {share:.0%} of the time after the first step goes to "{name}"{advice}'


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
    for name, apart in run.apart.items():
        yield {"clock": f"apart: {name}", "samples": apart.count, "total_s": apart.time}


def benchmarks(run: Run) -> Iterator[Benchmark]:
    if not _job_of(run):  # a rank's times count through its job
        walls = {run.name: run.step} if run.step else {}
        walls |= {f"{run.name}: {lap}": time for lap, time in run.whole_laps().items()}
        yield from (benchmark_of(run, name, run.hardware, {"wall": walls[name]}) for name in walls)


def timelines(run: Run) -> Iterator[NamedTimeline]:
    if run.timeline:
        name = f"{run.name}, rank {run.rank.number}" if run.rank and _job_of(run) else run.name
        yield NamedTimeline(name, run.timeline, _job_of(run) or id(run))


def _job_of(run: Run) -> tuple[str, int] | None:
    return (run.rank.job, run.rank.size) if run.rank and run.rank.size > 1 else None


def records(run: Run) -> Iterator[Record]:
    return ({"hardware": run.hardware, "verdict": run.verdict, **row} for row in _records(run))


VIEW = View(report, records, benchmarks, timelines, part_of=_job_of)
