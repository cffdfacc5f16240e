"""The sentence that ends the report of a run."""

from truelap.core.units import duration, percent, times
from truelap.features.training.result import Aside, Run, RunCause
from truelap.features.training.verdict import causes_of
from truelap.results import findings
from truelap.results.verdicts import Bound

_WORTH_SAYING = 1.1  # the speed-up that the next cause must allow
_CURES: dict[str, str] = {
    Bound.DATA: "with no wait for data",
    Bound.HOST: "without any of that time",
    Bound.DEVICE: "with the GPU never idle",
    Bound.COMPUTE: "with a model that cost nothing",
    Bound.LAUNCH: "compiled or as a CUDA graph",
    Bound.SYNC: "without the waits",
}
# What each cause does with a time, such as "3 ms of a 9 ms step" or "40% of the run".
_PHRASES: dict[str, str] = {
    Bound.DATA: "the loop waits {} for data",
    Bound.HOST: "{} is spent outside the model and its loader",
    Bound.COMPUTE: "the model and its optimizer take {}",
    Bound.LAUNCH: "the GPU waits while the host spends {} on launching work",
    Bound.TRANSFER: "copies between host and GPU take {}",
    Bound.COMMUNICATION: "communication, with any wait for other ranks, takes {}",
    Bound.SYNC: "host and GPU take turns, and the host waits {}",
    Bound.DEVICE: "the GPU is busy for {}",
    findings.recompiling.code: "recompiling takes {}",
    findings.shape_search.code: "cuDNN's planning for each new shape takes {}",
    findings.gc_pauses.code: "garbage collection takes {}",
    findings.allocator_retries.code: "the allocator's retries take {}",
    findings.debug_mode.code: "debugging takes {}",
    findings.oversubscribed.code: "too many threads keep the loop from a core for {}",
}


def conclusion(run: Run) -> str:
    if not run.step or not run.step.mean:
        sentence = "No steps were seen, so nothing is split into phases"
        if laps := longest_laps(run):
            sentence += f"; the lap {laps[0]!r} takes {duration(run.whole_laps()[laps[0]].median)}"
        return f"{sentence}."
    if not (causes := causes_of(run)):  # with phases from a later release
        return f"{run.verdict.capitalize()}: a step takes {duration(run.step.mean)}."
    if run.stalled:
        usual = f"after steps of {duration(run.step.mean)}"
        return f"Stalled: no step has ended for {duration(run.stalled)}, {usual}."
    first, step = causes[0], run.step.mean
    sentence = f"{first.verdict.capitalize()}: {_cause(run, first, step)}"
    if first.name == Bound.DEVICE and findings.slow_precision.among(run.findings):
        sentence += "; its float32 matrix work uses no tensor cores, so try TF32"
    elif first.gain and first.gain >= 1.05:
        sentence += f"; {_CURES.get(first.name, 'without that')}, the run could be "
        sentence += f"{_gain(first, first.gain)} as fast"
    elif first.name == Bound.DEVICE and first.gain:
        sentence += "; only less work on the GPU will help"
    return sentence + "".join(_next(run, cause, step) for cause in causes[1:2]) + "."


def _gain(cause: RunCause, gain: float) -> str:
    """The cost of a named cause is an estimate, while any other is all the time of its kind."""
    return f"{'at most' if cause.name == cause.verdict else 'about'} {times(gain)}"


def _next(run: Run, cause: RunCause, step: float) -> str:
    if (cause.gain or 1 / max(1e-9, 1 - cause.share)) < _WORTH_SAYING:
        return ""
    clause = f"; next, {_cause(run, cause, step)}"
    if cause.name == Bound.DATA and run.workers and not cause.outside:
        return f"{clause}, and a faster step would only wait longer for the workers"
    return clause + (f" ({_gain(cause, cause.gain)})" if cause.gain else "")


def _cause(run: Run, cause: RunCause, step: float) -> str:
    if cause.name == Bound.DEVICE and not (run.device and run.device.busy):
        return "work queues up for the GPU"
    if cause.name not in _PHRASES:
        return f"a step takes {duration(step)}, but the GPU's own time is not known"
    # With stalls or changes of speed, no one step stands for the run.
    is_typical = not cause.outside and len(run.segments) < 2
    is_typical &= cause.share >= 0.9 * min(1.0, cause.time / run.warm_steps / step)
    cost = f"{duration(min(step, cause.time / run.warm_steps))} of a {duration(step)} step"
    phrase = _PHRASES[cause.name]
    if cause.name == Bound.COMPUTE and (run.device or not run.updates):
        phrase = "the model takes {}"
    elif cause.name == Bound.HOST and run.generation and not run.updates:
        phrase = "{} is spent between the model's calls, as on choosing tokens"
    text = phrase.format(cost if is_typical else f"{percent(cause.share)} of the run")
    if cause.outside and cause.name == cause.verdict:
        return text + _outside(run, cause, cause.outside)
    if cause.name == Bound.DATA:
        return text + _slow_stage(run)
    line = next((line for line in run.lines if line.phase == "other" and not line.waits), None)
    if cause.name == Bound.HOST and line and line.time > cause.time / run.warm_steps / 2:
        return text + (line.location and f", most in {line.location}")
    return text


def _outside(run: Run, cause: RunCause, group: str) -> str:
    clause = f', much of it in "{group}"'
    line = run.apart[group].line if group in run.apart else None
    if cause.name == Bound.HOST and line:
        return f"{clause} at {line.partition(' `')[0]}"
    restarts = cause.name == Bound.DATA and group == Aside.EPOCH_STARTS and run.workers
    return clause + (", so check that persistent_workers is set" if restarts else "")


def _slow_stage(run: Run) -> str:
    if not run.stages_explain_wait:
        sending = " or at the cost of sending batches from the workers" if run.workers else ""
        return f", more than the loading stages explain, so look at the sampler{sending}"
    return f", whose slowest stage is {next(iter(run.stages))}" if run.stages else ""


def longest_laps(run: Run) -> list[str]:
    return sorted(run.laps, key=lambda name: -run.laps[name].mean * run.lap_counts.get(name, 1))
