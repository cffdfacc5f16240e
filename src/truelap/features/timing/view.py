"""The report of `bench`."""

from collections.abc import Iterator

from truelap.core.stats.series import INTERVAL_BATCHES
from truelap.core.units import duration, number, plural
from truelap.features.timing import view_parts
from truelap.features.timing.result import Timing, launches_in
from truelap.render.layout import SKEWED, WIDTH, bar, label, printable, shortened, spread, wrap
from truelap.results.base import Estimate

_KERNELS_SHOWN = _RANKS_SHOWN = 6


def title(timing: Timing) -> tuple[str, str]:
    return timing.name, f"{timing.hardware}, {timing.cache} cache"


def lines(timing: Timing) -> Iterator[str]:
    yield from _clocks(timing)
    yield from _ranks(timing)
    yield from view_parts.lines(timing)
    yield from _kernels(timing)


def further_passes(timing: Timing) -> list[str]:
    """For a candidate in a comparison; nothing, unless options asked for them."""
    found = list(view_parts.lines(timing))
    return (
        [*wrap("", f"{timing.name}, by itself"), *found, *wrap("  ", conclusion(timing))]
        if found
        else []
    )


def conclusion(timing: Timing) -> str:
    if timing.verdict == "cpu":
        return f"CPU: a call takes {duration(timing.wall.median)}{_caveat(timing)}."
    if timing.device is None:
        return "Unknown: without device time, there is no telling what sets the pace."
    device, host = duration(timing.device.median), duration(timing.host.median)
    if timing.device.mean > SKEWED * timing.device.median:
        device = f"{duration(timing.device.mean)} (on average)"
    if any(finding.code == "slower-when-traced" for finding in timing.findings):
        device += " (read too high)"
    launches = plural(launches_in(timing.kernels), "launch")
    sentences = {
        "device-bound": f"the GPU's {device} of work sets the pace",
        "transfer-bound": f"copies take most of the GPU's {device}, and set the pace",
        "sync-bound": f"host and GPU wait for each other, so {device} of GPU work takes {host}",
        "launch-bound": f"the GPU waits while the host spends {host} on {launches}",
        "host-bound": f"the GPU works for {device}, and waits for {host} of host code",
        "unknown": f"the GPU works for {device} and waits for the host, for a reason not known",
    }
    sentence = sentences.get(timing.verdict, f"the GPU works for {device}")
    return f"{timing.verdict.capitalize()}: {sentence}{view_parts.evidence(timing)}."


def _slower_on_average(timing: Timing) -> bool:
    return timing.pipelined.median > SKEWED * timing.wall.median


def _caveat(timing: Timing) -> str:
    if any(finding.code == "not-steady" for finding in timing.findings):
        return ", but that time is not steady"
    if _slower_on_average(timing):
        return f" as a rule, and {duration(timing.pipelined.median)} on average"
    return ""


def clocks_of(timing: Timing) -> dict[str, Estimate]:
    """Those that say something of their own."""
    clocks = {"wall": timing.wall}
    if timing.host != timing.wall:
        clocks |= {"host": timing.host, "pipelined": timing.pipelined}
    elif _slower_on_average(timing):
        clocks["pipelined"] = timing.pipelined
    if len(timing.devices) > 1 or (timing.devices and not timing.device):
        clocks |= timing.devices
    elif timing.device:
        clocks["device"] = timing.device
    return clocks


def _clocks(timing: Timing) -> Iterator[str]:
    clocks = clocks_of(timing)
    longest = max(clock.median for clock in clocks.values())
    for name, clock in clocks.items():
        picture = f"{bar(clock.median, longest)}  " if len(clocks) > 1 else ""
        yield f"{label(name)}{duration(clock.median):>8}  {picture}{spread(clock)}"
    if timing.device is None:
        yield from wrap(label("device"), f"not measured: {timing.methods.get('device', '')}")
    yield f"{label('first call')}{duration(timing.first_call):>8}"
    yield from wrap(label("method"), method_of(timing))


def _ranks(timing: Timing) -> Iterator[str]:
    ordered = sorted(timing.ranks, key=lambda own: -own.wall.median)
    shown = ordered if len(ordered) <= _RANKS_SHOWN else [*ordered[: _RANKS_SHOWN - 1], ordered[-1]]
    if ordered:
        each = ", ".join(f"{duration(own.wall.median)} on {own.rank}" for own in shown)
        lead = f"{len(ordered)} in step, and above is the slowest; wall time"
        note = ", each with its wait for the others"
        yield from wrap(label("ranks"), f"{lead} {each}{note}")


def method_of(timing: Timing) -> str:
    count = len(timing.wall.samples)
    parts = [
        f"medians of {count} samples, 95% intervals within this run"
        if count >= INTERVAL_BATCHES
        else f"medians of few samples ({count}), too few for an interval"
    ]
    if "," in (host := timing.methods.get("host", "")):  # anything beyond the plain clock
        parts.append(host.partition(", ")[2])
    if timing.device:
        parts.append(f"device time by {timing.methods.get('device', '').partition(':')[0]}")
    return "; ".join(parts)


def _kernels(timing: Timing) -> Iterator[str]:
    if not timing.kernels:
        return
    hidden = timing.kernels[_KERNELS_SHOWN:] if len(timing.kernels) > _KERNELS_SHOWN + 1 else ()
    several = len(timing.devices) > 1
    rows = [("kernel", "count", "time", "stream")]
    for kernel in timing.kernels[: len(timing.kernels) - len(hidden)]:
        stream = f"{kernel.device}/{kernel.stream}" if several else str(kernel.stream)
        rows.append((kernel.name, number(kernel.count), duration(kernel.time), stream))
    if hidden:
        count, time = launches_in(hidden), sum(k.time for k in hidden)
        rows.append((f"{len(hidden)} more", number(count), duration(time), ""))
    last = max(len(row[3]) for row in rows)
    room = WIDTH - 22 - last
    for name, count_text, time_text, stream in rows:
        figures = f"{count_text:>8}{time_text:>10}  {printable(stream):>{last}}"
        yield f"  {shortened(name, room):<{room}}{figures}".rstrip()
