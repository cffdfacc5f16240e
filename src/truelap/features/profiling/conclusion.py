"""A profile's verdict as a sentence: what limits the speed, where, and what to try."""

from collections.abc import Mapping
from operator import attrgetter

from truelap.core.units import amount, duration, percent, plural
from truelap.features.profiling.folding import Measure, folded, hottest
from truelap.features.profiling.result import Cost, Profile
from truelap.results import findings
from truelap.results.verdicts import Bound
from truelap.trace.cells import (
    COMMUNICATION,
    COMPILING,
    DATA,
    FORWARD,
    OPTIMIZER,
    OTHER,
    OUTSIDE,
    PYTHON,
    UNKNOWN,
)

_COMPILE = "torch.compile, which fuses small operators"
_PLANS = 5e-4  # seconds on the host; a longer call of an operator plans or loads its kernels
_IN_WORDS: dict[str | None, str] = {OTHER: "code outside the passes and the optimizer"}


def measure_of(profile: Profile) -> Measure:
    return attrgetter("host" if profile.by_host else "time")


def conclusion(profile: Profile) -> str:
    if not profile.ok or profile.step is None:
        return _out_of_memory(profile)
    if findings.uneven_steps.among(profile.findings):
        return f"{_of_the_step(profile)} This is for the mean of uneven steps."
    return _of_the_step(profile)


def _of_the_step(profile: Profile) -> str:
    measure, step = measure_of(profile), profile.usual_step
    whole = sum(map(measure, profile.operators.values())) or step or 1
    name, cost = _place(profile, measure)
    clock = (
        "the time" if profile.clock == "host" else "host time" if profile.by_host else "GPU time"
    )
    place = f"{name} takes {percent(measure(cost) / whole)} of {clock}"
    operators = [n for n in _ranked(profile.operators, measure) if n != PYTHON][:2]
    slow = findings.slow_precision.among(profile.findings)
    idle = f"the GPU is idle for {percent(1 - profile.busy_share)} of the step"
    if profile.traces and (said := _of_a_trace(profile, place, idle)):
        return said
    if profile.verdict == Bound.DATA:
        return f"Data-bound: {place}; `truelap run` names the loader's slow stage."
    if profile.verdict == Bound.COMMUNICATION:
        return f"Communication-bound: {place}; `truelap run` says whether one rank is late."
    if UNKNOWN in name:
        return f"Unknown: {place}, as when a graph was built earlier or in another thread."
    if profile.verdict == Bound.SYNC:
        line = next(iter(_ranked(profile.lines or profile.operators, attrgetter("wait"))))
        remedy = "Try keeping values on the GPU, and reading them less often"
        return f"Sync-bound: {idle}, as the host stops to wait for it at {line}. {remedy}."
    if profile.verdict == Bound.LAUNCH:
        launches = plural(round(sum(k.calls for k in profile.kernels.values())), "launch")
        return (
            f"Launch-bound: {idle}, waiting for {launches}, above all {' and '.join(operators)}; "
            f'{place}. Try torch.compile(mode="reduce-overhead"), or a larger batch.'
        )
    advice = _advice(profile, name, cost, whole)
    if profile.verdict == Bound.HOST:
        return f"Host-bound: {idle}; {place}{advice}."
    if slow and not profile.by_host:
        return f'Compute-bound in float32: {place}. Try torch.set_float32_matmul_precision("high").'
    lead = {Bound.CPU: "CPU", Bound.UNKNOWN: "Without GPU times"}.get(profile.verdict)
    return f"{lead or profile.verdict.capitalize()}: {place}{advice}."


def _of_a_trace(profile: Profile, place: str, idle: str) -> str | None:
    """None where the sentence is that of a live profile."""
    step = profile.usual_step or 1
    if profile.verdict == Bound.DATA:
        wait = profile.data_wait
        return (
            f"Data-bound: {percent(wait / step)} of the step is a wait for the DataLoader. Try "
            "more workers (num_workers); `truelap run` names the loader's slow stage."
        )
    if profile.verdict == Bound.COMMUNICATION:
        exposed = percent(profile.parts.get(COMMUNICATION, Cost()).time / step)
        lead = f"Communication-bound: exposed collectives take {exposed} of the step"
        if profile.straggler is not None:
            phase = _IN_WORDS.get(profile.straggler_phase, profile.straggler_phase)
            late = f"rank {profile.straggler}" + (f", which is slow in {phase}" if phase else "")
            if findings.missing_ranks.among(profile.findings):
                return f"{lead}; the last to arrive is {late}, unless a missing rank is later."
            return f"{lead}, as the others wait for {late}."
        if (own := profile.communication) and (own.waiting or 0) > (own.transfer or 0):
            return f"{lead}, mostly as ranks are late by turns. Try evening out their work."
        return f"{lead}. Try overlapping them with other work, or a larger batch."
    if findings.trace_cut_short.among(profile.findings):
        return f"Unknown, as a file is cut short; in what was read, {place}."
    if profile.verdict == Bound.UNKNOWN and profile.clock == "device":
        return f"Unknown: {idle}, and the trace has no host events to say why."
    return None


def _ranked(rows: Mapping[str, Cost], measure: Measure) -> list[str]:
    return sorted(rows, key=lambda name: -measure(rows[name]))


def _place(profile: Profile, measure: Measure) -> tuple[str, Cost]:
    part = {Bound.DATA: DATA, Bound.COMMUNICATION: COMMUNICATION}.get(profile.verdict)
    if part in profile.parts:
        return part, profile.parts[part]
    if "host" in profile.methods and profile.kernels:  # the trace has nothing but the GPU's work
        return next(iter(profile.kernels.items()))
    places = [(name, cost) for name, cost in profile.parts.items() if name != OUTSIDE]
    places += filter(None, [hottest(folded(profile.modules, measure), measure)])
    places.append((f"what is {UNKNOWN}", Cost(profile.unattributed, host=profile.unattributed)))
    outside = measure(profile.parts.get(OUTSIDE, Cost()))
    if all(measure(cost) < outside for _, cost in places):
        places = list((profile.lines or profile.operators).items())
        if not profile.lines and FORWARD in profile.parts:  # a trace without stacks
            return _IN_WORDS[OTHER], profile.parts[OUTSIDE]
    return max(places, key=lambda place: measure(place[1]), default=("nothing", Cost()))


def _advice(profile: Profile, place: str, there: Cost, whole: float) -> str:
    measure = measure_of(profile)
    if place == COMPILING:
        return ". Try shapes that stay the same, or record later steps"
    if place == OPTIMIZER:
        return ". Try the optimizer's fused=True, or a larger batch"
    if profile.verdict == Bound.TRANSFER:
        return ". Try keeping the data on the GPU, or pinned memory with truelap.prefetch"
    top = next((name for name in _ranked(profile.operators, measure) if name != PYTHON), PYTHON)
    cost = profile.operators.get(top, Cost())
    if top == PYTHON or measure(profile.operators.get(PYTHON, Cost())) > whole / 2:
        lines = _ranked(profile.lines, measure)[:1]
        at = "".join(f", and {line} is the longest line" for line in lines if line != place)
        return f". Most goes to Python and not to an operator{at}; try doing less there"
    share = f"; the longest operator is {top}, with {percent(measure(cost) / whole)}"
    share = "" if top == place else share
    if profile.verdict == Bound.HOST:
        each = cost.host / (cost.calls or 1)
        remedy = "shapes that stay the same, or later steps" if each > _PLANS else "fewer calls"
        return f"{share}, at {duration(each)} a call. Try {remedy}"
    if there.flops != 0 and sum(map(measure, profile.matrix_operators)) > whole / 2:
        wide = any(" float32 " in name or " tf32 " in name for name in list(profile.shapes)[:3])
        narrower = wide and profile.clock == "device"
        return (
            f"{share}. Try {'bfloat16 autocast' if narrower else 'smaller or fewer matrices there'}"
        )
    is_compiled = any(row.unsplit for row in profile.operators.values())
    return f"{share}. Try {'less work there' if is_compiled else _COMPILE}"


def _out_of_memory(profile: Profile) -> str:
    parts = {name: size for name, size in profile.memory.items() if size and name != "peak"}
    if not parts:
        return "Out of memory."
    name = max(parts, key=parts.__getitem__)
    return f"Out of memory: the largest part in use was {name}, with {amount(parts[name], 'B')}."
