"""The blocks of `bench`'s report that only some options give."""

from collections.abc import Iterator

from truelap.core.estimate import interval_text
from truelap.core.units import amount, duration, number, plural, times
from truelap.features.kernels import view as kernel_view
from truelap.features.kernels.rules import NEAR_CEILING
from truelap.features.timing.result import UNDERFILLED_BELOW, Load, Rate, Timing
from truelap.render.blocks import Block, Facts, Row, Table
from truelap.results.verdicts import Bound

_LOAD_ROWS = ("time", "SM clock", "throttle", "power", "energy")
_MOSTLY_FILLED = 0.9  # share of the GPU that grids occupy; more is not worth a line
_WORTH_A_GRAPH = 1.1  # speed-up; a smaller one does not repay the work of capturing a graph


def blocks(timing: Timing) -> Iterator[Block]:
    """A part that was asked for has an entry in `methods`, even if it could not be measured."""
    sections = {"roofline": _roofline, "memory": _memory, "graph": _graph, "threaded": _threaded}
    asked = [(sections[key], timing.methods[key]) for key in sections if key in timing.methods]
    if lines := [line for section, method in asked for line in section(timing, method)]:
        yield Facts(lines)
    if "limits" in timing.methods:
        yield from kernel_view.limits(timing.kernels, timing.methods.get("counters"))
    if timing.burst and timing.sustained:
        rows = zip(_LOAD_ROWS, _load(timing.burst), _load(timing.sustained), strict=True)
        cells = [Row(name, [burst or "too short", long]) for name, burst, long in rows if long]
        yield Table("Under load", cells, ["burst", "sustained"])
        yield Facts([("measured in", timing.methods.get("sustained"))])


def evidence(timing: Timing) -> str:
    """The end of the verdict's sentence: the figure from `explain` that supports it."""
    roofline, verdict = timing.roofline, timing.verdict
    if verdict == Bound.LAUNCH and timing.graph:
        replay = timing.graph.pipelined.median
        # Pipelined time can exceed wall time if the host slowed down between the two passes.
        eager = min(timing.pipelined.median, timing.wall.median)
        if replay and (gain := eager / replay) >= _WORTH_A_GRAPH:
            return f"; as a CUDA graph a call takes {duration(replay)} ({times(gain)} faster)"
        return "; a CUDA graph gains little"
    if roofline is None:
        return ""
    rates = {Bound.COMPUTE: (roofline.compute, "FLOP/s"), Bound.MEMORY: (roofline.memory, "B/s")}
    rate, unit = rates.get(verdict, (None, ""))
    if rate and (rate.share or 0) >= NEAR_CEILING:
        return f", at {_of_ceiling(rate, unit)}"
    fill = roofline.fill
    if verdict == Bound.UNDERFILLED and fill is not None and fill < UNDERFILLED_BELOW:
        return f", with grids that can occupy only {_rough_share(fill)} of it"
    if limit := kernel_view.main_limit(timing.kernels, verdict):
        return f"; {limit}"
    return "; what limits it is not known" if verdict == Bound.DEVICE else ""


def _of_ceiling(rate: Rate, unit: str) -> str:
    share = _rough_share(rate.share or 0)
    return f"{amount(rate.per_second, unit)}, {share} of its ceiling ({rate.ceiling_name})"


def _rough_share(share: float) -> str:
    return "under 1%" if share < 0.005 else f"{share:.0%}"


def _roofline(timing: Timing, covers: str) -> Iterator[tuple[str, str]]:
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
            against = f"{_rough_share(rate.share or 0)} of {ceiling} ({rate.ceiling_name})"
        yield name, f"{amount(rate.per_second, f'{unit}/s')}, {against}"
    if counted:
        yield "counted", f"{' and '.join(counted)} a call: {covers}"
    elif timing.verdict != Bound.CPU:  # plain Python has no use for a roofline
        yield "roofline", f"not measured: {covers}"
    if roofline and roofline.fill is not None and roofline.fill < _MOSTLY_FILLED:
        yield "grids", f"can occupy {_rough_share(roofline.fill)} of the GPU"


def _memory(timing: Timing, method: str) -> Iterator[tuple[str, str]]:
    if not (memory := timing.memory):
        return
    text = f"not measured: {method}"
    if memory.peak is not None and memory.held is not None:
        own = amount(max(0, memory.peak - memory.held), "B")
        text = f"{amount(memory.peak, 'B')}, of which the call takes {own}"
    if (count := memory.driver_allocations) is not None:
        text += f"; {plural(count, 'driver allocation') if count else 'no driver allocations'}"
    yield "peak memory", text


def _graph(timing: Timing, method: str) -> Iterator[tuple[str, str]]:
    text = f"not measured: {method}"
    if graph := timing.graph:
        text = f"{duration(graph.wall.median)} wall, {duration(graph.pipelined.median)} pipelined"
    yield "as a graph", text


def _threaded(timing: Timing, method: str) -> Iterator[tuple[str, str]]:
    if not (threaded := timing.threaded):
        return
    gain = f", {times(threaded.throughput / threaded.alone)} one thread's" if threaded.alone else ""
    latency = f"latency {duration(threaded.latency.median)} ({interval_text(threaded.latency)})"
    yield f"{threaded.count} threads", latency
    yield "", f"{number(threaded.throughput)} calls a second in all{gain}; {method}"


def _load(load: Load) -> list[str | None]:
    """The cells for `_LOAD_ROWS`."""
    return [
        duration(load.time.median),
        f"{load.clock_mhz} MHz" if load.clock_mhz else None,
        (", ".join(load.throttle_reasons) or "none") if load.clock_mhz else None,
        f"{load.watts:.0f} W" if load.watts else None,
        f"{_joules(load.joules)} a call" if load.joules else None,
    ]


def _joules(joules: float) -> str:
    return f"{joules:.3g} J" if joules >= 0.9995 else f"{1e3 * joules:.3g} mJ"
