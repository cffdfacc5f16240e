"""The lines of `bench`'s report that only some options give."""

from collections.abc import Callable, Iterator

from truelap.core.units import amount, duration, number, plural, times
from truelap.features.timing.result import Timing
from truelap.features.timing.result_parts import Load, Rate
from truelap.render.layout import label, spread, wrap

_MOSTLY_FILLED = 0.9
_WORTH_A_GRAPH = 1.1


def lines(timing: Timing) -> Iterator[str]:
    sections = {
        "roofline": _roofline,
        "memory": _memory,
        "graph": _graph,
        "threaded": _threaded,
        "sustained": _sustained,
    }
    for key, section in sections.items():
        if key in timing.methods:
            yield from section(timing, timing.methods[key])


def evidence(timing: Timing) -> str:
    """The end of the verdict's sentence."""
    roofline, verdict = timing.roofline, timing.verdict
    if verdict == "launch-bound" and timing.graph:
        replay = timing.graph.pipelined.median
        # A share of a loop exceeds a whole call if the host slowed down between the two passes.
        eager = min(timing.pipelined.median, timing.wall.median)
        if replay and (gain := eager / replay) >= _WORTH_A_GRAPH:
            return f"; as a CUDA graph a call takes {duration(replay)} ({times(gain)} faster)"
        return "; a CUDA graph gains little"
    if roofline is None:
        return ""
    if verdict == "compute-bound" and roofline.compute:
        return f", at {_of_ceiling(roofline.compute, 'FLOP/s')}"
    if verdict == "memory-bound" and roofline.memory:
        return f", at {_of_ceiling(roofline.memory, 'B/s')}"
    if verdict == "underfilled" and roofline.fill is not None:
        return f", with grids that can occupy only {_percent(roofline.fill)} of it"
    return "; what limits it is not known" if verdict == "device-bound" else ""


def _of_ceiling(rate: Rate, unit: str) -> str:
    share = _percent(rate.share or 0)
    return f"{amount(rate.per_second, unit)}, {share} of its ceiling ({rate.ceiling_name})"


def _percent(share: float) -> str:
    return "under 1%" if share < 0.005 else f"{share:.0%}"


def _roofline(timing: Timing, covers: str) -> Iterator[str]:
    roofline = timing.roofline
    rates = (roofline.compute, roofline.memory) if roofline else (None, None)
    counted = []
    for name, unit, rate in zip(("compute", "memory"), ("FLOP", "B"), rates, strict=True):
        if rate is None:
            continue
        counted.append(amount(rate.amount, unit))
        against = f"ceiling not measured: {rate.ceiling_name}"
        if rate.ceiling:
            ceiling = amount(rate.ceiling, f"{unit}/s")
            against = f"{_percent(rate.share or 0)} of {ceiling} ({rate.ceiling_name})"
        yield from wrap(label(name), f"{amount(rate.per_second, f'{unit}/s')}, {against}")
    if counted:
        yield from wrap(label("counted"), f"{' and '.join(counted)} a call: {covers}")
    elif timing.verdict != "cpu":  # plain Python has no use for a roofline
        yield from wrap(label("roofline"), f"not measured: {covers}")
    if roofline and roofline.fill is not None and roofline.fill < _MOSTLY_FILLED:
        yield f"{label('grids')}can occupy {_percent(roofline.fill)} of the GPU"


def _memory(timing: Timing, method: str) -> Iterator[str]:
    if not (memory := timing.memory):
        return
    text = f"not measured: {method}"
    if memory.peak is not None and memory.held is not None:
        own = amount(max(0, memory.peak - memory.held), "B")
        text = f"{amount(memory.peak, 'B')}, of which the call takes {own}"
    if (count := memory.driver_allocations) is not None:
        text += f"; {plural(count, 'driver allocation') if count else 'no driver allocations'}"
    yield from wrap(label("peak memory"), text)


def _graph(timing: Timing, method: str) -> Iterator[str]:
    text = f"not measured: {method}"
    if graph := timing.graph:
        text = f"{duration(graph.wall.median)} wall, {duration(graph.pipelined.median)} pipelined"
    yield from wrap(label("as a graph"), text)


def _threaded(timing: Timing, method: str) -> Iterator[str]:
    if not (threaded := timing.threaded):
        return
    gain = times(threaded.throughput / threaded.alone) if threaded.alone else "unlike"
    latency = f"latency {duration(threaded.latency.median)} ({spread(threaded.latency)})"
    yield from wrap(label(f"{threaded.count} threads"), latency)
    throughput = f"{number(threaded.throughput)} calls a second in all, {gain} one thread's"
    for text in (throughput, method):
        yield from wrap(label(""), text)


def _sustained(timing: Timing, method: str) -> Iterator[str]:
    if not (timing.burst and timing.sustained):
        return
    cells: dict[str, Callable[[Load], str | None]] = {
        "time": lambda load: duration(load.time.median),
        "SM clock": lambda load: f"{load.clock_mhz} MHz" if load.clock_mhz else None,
        "throttle": lambda load: (
            (", ".join(load.throttle_reasons) or "none") if load.clock_mhz else None
        ),
        "power": lambda load: f"{load.watts:.0f} W" if load.watts else None,
        "energy": lambda load: f"{_joules(load.joules)} a call" if load.joules else None,
    }
    yield f"{label('under load')}{'burst':<26}sustained"
    for name, cell in cells.items():
        if sustained := cell(timing.sustained):
            burst = cell(timing.burst) or "too short for NVML"
            yield from wrap(label(f"  {name}"), f"{burst:<25} {sustained}")
    yield from wrap(label("  from"), method)


def _joules(joules: float) -> str:
    return f"{joules:.3g} J" if joules >= 0.9995 else f"{1e3 * joules:.3g} mJ"
