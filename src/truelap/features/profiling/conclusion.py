"""A profile's verdict as a sentence: what limits the speed, where, and what to try."""

from collections.abc import Mapping
from operator import attrgetter

from truelap.core.units import amount, duration, percent, plural
from truelap.features.profiling.folding import Measure, folded, hottest
from truelap.features.profiling.result import Cost, Profile
from truelap.results import findings
from truelap.results.verdicts import Bound
from truelap.trace.cells import COMMUNICATION, DATA, OPTIMIZER, OUTSIDE, PYTHON, UNKNOWN

_COMPILE = "torch.compile, which fuses small operators"


def measure_of(profile: Profile) -> Measure:
    return attrgetter("host" if profile.by_host else "time")


def conclusion(profile: Profile) -> str:
    if not profile.ok or profile.step is None:
        return _out_of_memory(profile)
    measure, step = measure_of(profile), profile.step.median
    whole = sum(map(measure, profile.operators.values())) or step
    name, cost = _place(profile, measure)
    clock = (
        "the time" if profile.clock == "host" else "host time" if profile.by_host else "GPU time"
    )
    place = f"{name} takes {percent(measure(cost) / whole)} of {clock}"
    operators = [n for n in _ranked(profile.operators, measure) if n != PYTHON][:2]
    slow = findings.slow_precision.among(profile.findings)
    idle = f"the GPU is idle for {percent(max(0, 1 - profile.total / (step or 1)))} of the step"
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


def _ranked(rows: Mapping[str, Cost], measure: Measure) -> list[str]:
    return sorted(rows, key=lambda name: -measure(rows[name]))


def _place(profile: Profile, measure: Measure) -> tuple[str, Cost]:
    part = {Bound.DATA: DATA, Bound.COMMUNICATION: COMMUNICATION}.get(profile.verdict)
    if part in profile.parts:
        return part, profile.parts[part]
    places = [(name, cost) for name, cost in profile.parts.items() if name != OUTSIDE]
    places += filter(None, [hottest(folded(profile.modules, measure), measure)])
    places.append((f"what is {UNKNOWN}", Cost(profile.unattributed, host=profile.unattributed)))
    outside = measure(profile.parts.get(OUTSIDE, Cost()))
    if all(measure(cost) < outside for _, cost in places):
        places = list((profile.lines or profile.operators).items())
    return max(places, key=lambda place: measure(place[1]), default=("nothing", Cost()))


def _advice(profile: Profile, place: str, there: Cost, whole: float) -> str:
    measure = measure_of(profile)
    if place == OPTIMIZER:
        return ". Try the optimizer's fused=True, or a larger batch"
    if profile.verdict == Bound.TRANSFER:
        return ". Try keeping the data on the GPU, or pinned memory with truelap.prefetch"
    top = next(iter(_ranked(profile.operators, measure)), PYTHON)
    cost = profile.operators.get(top, Cost())
    if top == PYTHON:
        lines = _ranked(profile.lines, measure)[:1]
        at = "".join(f", and {line} is the longest line" for line in lines if line != place)
        return f". Most goes to Python and not to an operator{at}; try doing less there"
    share = f"; the longest operator is {top}, with {percent(measure(cost) / whole)}"
    if profile.verdict == Bound.HOST:
        each = duration(cost.host / (cost.calls or 1))
        return f"{share}, at {each} a call. Try shapes that stay the same, or fewer calls"
    if there.flops and sum(measure(c) for c in profile.operators.values() if c.flops) > whole / 2:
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
