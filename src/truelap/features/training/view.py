"""The report of `watch` and `truelap run`."""

from collections.abc import Iterator

from truelap.core.units import duration, number, plural, times
from truelap.features.training.result import TRAINING_STEP, Apart, Line, Run
from truelap.features.training.verdict import causes
from truelap.render.layout import bar, label, printable, shortened, spread, wrap

_MOST_STAGES, _MOST_LAPS = 6, 20
_NEGLIGIBLE = 0.01
_WORTH_SAYING = 0.25
_NAME = 24


def title(run: Run) -> tuple[str, str]:
    counts = plural(run.steps, run.unit)
    if run.unit == TRAINING_STEP and run.updates != run.steps:
        counts += f", {plural(run.updates, 'update')}"
    rank = f", rank {run.rank.number} of {run.rank.size}" if run.rank and run.rank.size > 1 else ""
    return run.name + rank, f"{run.hardware}, {counts}"


def lines(run: Run) -> Iterator[str]:
    if run.step:
        yield from _step(run)
    if run.lines:
        yield "  lines, a step"
    for line in run.lines:
        yield from wrap(f"    {duration(line.time):>8}  ", line_text(line))
    yield from stage_lines(run.stages, run.workers)
    yield from _laps(run)
    if run.apart:
        yield f"  {'apart':<{_NAME}}{'count':>8}{'in all':>10}"
    for name, apart in run.apart.items():
        row = f"{_named(name)}{number(apart.count):>8}{duration(apart.time):>10}"
        yield from wrap(f"{row}  ", where(apart)) or [row]
    if run.methods:
        yield from wrap(label("method"), "; ".join(run.methods.values()))
    if run.ended:
        yield from wrap(label("ended"), run.ended)


def line_text(line: Line) -> str:
    inside = f", in {line.inside}" if line.inside else ""
    return line.place + inside + f", waiting for the GPU in {line.phase}" * line.waits


def where(apart: Apart) -> str:
    return apart.line or f"mostly {apart.phase}" * (apart.phase not in (None, "other"))


def is_unmeasured(run: Run, phase: str) -> bool:
    return phase == "data" and not run.phases[phase] and phase in run.methods


def longest_laps(run: Run) -> list[str]:
    return sorted(run.laps, key=lambda name: -run.laps[name].mean * run.lap_counts.get(name, 1))


def _named(name: str) -> str:
    return f"    {shortened(name, _NAME - 2):<{_NAME - 2}}"


def _step(run: Run) -> Iterator[str]:
    assert run.step
    step, device = run.step.mean, run.device
    rate = f", {number(round(run.samples / step, 1))} samples/s" if run.samples and step else ""
    median = f"median {duration(run.step.median)} ({spread(run.step).partition(', mean')[0]})"
    yield from wrap(f"  {'step':<16}{duration(step):>8}  ", median + rate)
    waits = {p: t for p, t in device.waits.items() if t > _NEGLIGIBLE * step} if device else {}
    if device:
        yield f"{'host':>26}{'GPU':>35}" + f"{'host waits':>12}" * bool(waits)
    for phase, time in run.phases.items():
        on_gpu = device.phases.get(phase, 0.0) if device else 0.0
        row = f"    {printable(phase):<14}{duration(time):>8} {time / step if step else 0:>5.0%}"
        row += f"  {bar(time, step, 0)}"
        if is_unmeasured(run, phase):
            row = f"    {phase:<14}not measured"
        elif device:
            row += f" {duration(on_gpu) if on_gpu else '-':>10}"
            row += f"{duration(waits[phase]):>12}" if phase in waits else ""
        if time or on_gpu or phase == "data":
            yield row.rstrip()
    if device and device.busy is not None and run.idle is not None:
        launches = plural(round(device.launches or 0), "launch")
        yield f"  {'GPU busy':<16}{duration(device.busy):>8}  idle {run.idle:.0%}, {launches}"


def stage_lines(stages: dict[str, float], workers: int | None = None) -> Iterator[str]:
    if not (total := sum(stages.values())):
        return
    where = f"in {plural(workers, 'worker')}" if workers else ""
    yield f"  {'loading a sample':<{_NAME}}{duration(total):>8}  {where}".rstrip()
    shown = {n: t for n, t in list(stages.items())[:_MOST_STAGES] if t >= _NEGLIGIBLE * total}
    if len(stages) == len(shown) + 1:
        shown = stages
    elif len(stages) > len(shown):
        shown[f"{len(stages) - len(shown)} more"] = max(0.0, total - sum(shown.values()))
    for name, time in shown.items():
        row = f"{_named(name)}{duration(time):>8} {time / total:>5.0%}  {bar(time, total, 0)}"
        yield row.rstrip()


def _laps(run: Run) -> Iterator[str]:
    if run.laps:
        header = f"  {'laps':<{_NAME}}{'count':>8}{'median':>10}{'mean':>10}"
        yield header + f"{'on the GPU':>12}" * bool(run.device_laps)
    longest = longest_laps(run)
    for name in filter(set(longest[:_MOST_LAPS]).__contains__, run.laps):
        lap, on_gpu = run.laps[name], run.device_laps.get(name)
        row = f"{_named(name)}{number(run.lap_counts.get(name, len(lap.samples))):>8}"
        row += f"{duration(lap.median):>10}{duration(lap.mean):>10}"
        yield row + (f"{duration(on_gpu.median):>12}" if on_gpu else "")
    if len(longest) > _MOST_LAPS:
        yield f"    and {len(longest) - _MOST_LAPS} more"


def conclusion(run: Run) -> str:
    if not run.step or not run.step.mean:
        lap = next(iter(longest_laps(run)), None)
        timed = "" if lap is None else f"; the lap {lap!r} takes {_lap_time(run, lap)}"
        return f"No steps were seen, so nothing is split into phases{timed}."
    step = run.step.mean
    sentence = f"{run.verdict.capitalize()}: {_cause(run, step)}"
    if run.gain and run.gain >= 1.05:
        sentence += f"; {_CURES.get(run.verdict, 'without that')}, a step could be at most "
        sentence += f"{times(run.gain)} as fast"
    elif run.verdict == "device-bound" and run.gain:
        sentence += "; only less work on the GPU will help"
    return sentence + _beside_the_steps(run, step) + "."


def _lap_time(run: Run, name: str) -> str:
    return duration(run.whole_laps()[name].median)


_CURES = {
    "data-bound": "with no wait for data",
    "host-bound": "without any of that time",
    "device-bound": "with the GPU never idle",
    "compute-bound": "with a model that cost nothing",
    "launch-bound": "compiled or as a CUDA graph",
    "sync-bound": "without the waits",
}


def _cause(run: Run, step: float) -> str:
    def of_step(time: float) -> str:
        return f"{duration(min(time, step))} of a {duration(step)} step"

    try:
        cost = causes(run.phases, run.device).get(run.verdict, 0.0)
    except KeyError:  # phases from a later release
        cost = 0.0
    device = run.device
    if run.verdict == "data-bound":
        return f"the loop waits {of_step(cost)} for data{_slow_stage(run)}"
    if run.verdict == "host-bound":
        line = next((line for line in run.lines if line.phase == "other" and not line.waits), None)
        place = line.place.partition(" `")[0] if line and line.time > cost / 2 else ""
        most = place and f", most in {place}"
        return f"{of_step(cost)} is spent outside the model and its loader{most}"
    if run.verdict == "compute-bound":
        return f"the model and its optimizer take {of_step(cost)}"
    if run.verdict == "launch-bound":
        return f"the GPU waits while the host spends {of_step(cost)} on launching work"
    if run.verdict == "transfer-bound":
        copying = device.phases.get("transfer", 0.0) if device else 0.0
        return f"copies between host and GPU take {of_step(max(cost, copying))}"
    if run.verdict == "communication-bound":
        blocked = max(cost, device.exposed if device else 0.0)
        return f"communication, with any wait for other ranks, takes {of_step(blocked)}"
    if run.verdict == "sync-bound" and device:
        return f"host and GPU take turns, as the host waits {of_step(sum(device.waits.values()))}"
    if run.verdict == "device-bound":
        busy = device and device.busy
        return f"the GPU works {of_step(min(busy, step))}" if busy else "work queues for the GPU"
    return f"a step takes {duration(step)}, but the GPU's own time is not known"


def _slow_stage(run: Run) -> str:
    if "stages" in run.methods:
        passing = " or at what the workers hand over" * bool(run.workers)
        return f", more than its stages explain, so look at the sampler{passing}"
    return f", whose slowest stage is {next(iter(run.stages))}" if run.stages else ""


def _beside_the_steps(run: Run, step: float) -> str:
    """What recurs and takes much of the run, although it is no steady step."""
    recurring = {name: apart for name, apart in run.apart.items() if name in _RECURRING}
    extra = {
        name: apart.time - step * apart.count * _RECURRING[name]
        for name, apart in recurring.items()
        if apart.count > 1
    }
    total = step * run.steps + sum(max(0.0, time) for time in extra.values())
    name = max(extra, key=extra.__getitem__, default=None)
    if name is None or not extra[name] > _WORTH_SAYING * total > 0:
        return ""
    restarts = name == "epoch starts" and bool(run.workers)
    advice = ", so check that persistent_workers is set" * restarts
    share = extra[name] / total
    return f"; besides, {share:.0%} of the time after the first step goes on {name}{advice}"


# Each with whether its members are steps, whose steady part is counted already.
_RECURRING = {
    **dict.fromkeys(("warm-up", "epoch starts", "slow steps"), 1),
    **dict.fromkeys(("validation", "inference calls", "between epochs"), 0),
}
