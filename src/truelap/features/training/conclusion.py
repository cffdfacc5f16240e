"""The sentence in which the report of a run ends."""

from truelap.core.units import duration, times
from truelap.features.training.result import RECURRING, Aside, Run
from truelap.features.training.verdict import causes
from truelap.results.verdicts import Bound

_WORTH_SAYING = 0.25  # of a run's time, for something beside its steady steps to be named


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
    elif run.verdict == Bound.DEVICE and run.gain:
        sentence += "; only less work on the GPU will help"
    return sentence + _beside_the_steps(run, step) + "."


def _lap_time(run: Run, name: str) -> str:
    return duration(run.whole_laps()[name].median)


_CURES = {
    Bound.DATA: "with no wait for data",
    Bound.HOST: "without any of that time",
    Bound.DEVICE: "with the GPU never idle",
    Bound.COMPUTE: "with a model that cost nothing",
    Bound.LAUNCH: "compiled or as a CUDA graph",
    Bound.SYNC: "without the waits",
}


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
        return f"host and GPU take turns, as the host waits {of_step(sum(device.waits.values()))}"
    if run.verdict == Bound.DEVICE:
        busy = device and device.busy
        return f"the GPU works {of_step(min(busy, step))}" if busy else "work queues for the GPU"
    return f"a step takes {duration(step)}, but the GPU's own time is not known"


def _slow_stage(run: Run) -> str:
    if not run.stages_explain_wait:
        passing = " or at what the workers hand over" if run.workers else ""
        return f", more than its stages explain, so look at the sampler{passing}"
    return f", whose slowest stage is {next(iter(run.stages))}" if run.stages else ""


def longest_laps(run: Run) -> list[str]:
    return sorted(run.laps, key=lambda name: -run.laps[name].mean * run.lap_counts.get(name, 1))


def _beside_the_steps(run: Run, step: float) -> str:
    """A clause about what recurs and takes much of the run, although it is no steady step."""
    recurring = (name for name in run.apart if name in (Aside.WARM_UP, *RECURRING))
    extra = {name: run.excess(name, step) for name in recurring if run.apart[name].count > 1}
    total = step * run.steps + sum(max(0.0, time) for time in extra.values())
    name = max(extra, key=extra.__getitem__, default=None)
    if name is None or not extra[name] > _WORTH_SAYING * total > 0:
        return ""
    restarts = name == Aside.EPOCH_STARTS and run.workers
    advice = ", so check that persistent_workers is set" if restarts else ""
    share = extra[name] / total
    return f"; besides, {share:.0%} of the time after the first step goes on {name}{advice}"
