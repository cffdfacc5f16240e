"""Results as plain text, 80 columns wide."""

import textwrap
import unicodedata
from collections.abc import Iterator

from truelap.results.base import Estimate, Finding, Result
from truelap.results.checkup import Check, Checkup
from truelap.results.timing import Timing
from truelap.results.units import duration, number, plural
from truelap.stats.series import INTERVAL_BATCHES

WIDTH = 80
_BAR = 16
_KERNELS_SHOWN = 6
_LABEL = 14
_SKEWED = 1.25


def render(result: Result) -> str:
    if isinstance(result, Timing):
        body = [*_heading(result), *_clocks(result), *_kernels(result)]
    elif isinstance(result, Checkup):
        body = [*_facts(result), *(line for check in result.checks for line in _check(check))]
    else:
        raise TypeError(f"there is no report for a {type(result).__name__}")
    warnings = [line for finding in result.findings for line in _finding(finding)]
    return "\n".join([*body, *warnings, *_wrap("", conclusion(result))])


def printable(text: str) -> str:
    """Text from users and files, on one line and with terminal escapes spelt out."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c
        for c in text
    )


def conclusion(result: Result) -> str:
    """The verdict, in one sentence."""
    if isinstance(result, Checkup):
        return _checkup_conclusion(result)
    assert isinstance(result, Timing)
    if result.verdict == "cpu":
        return f"CPU: a call takes {duration(result.wall.median)}{_caveat(result)}."
    if result.device is None:
        return "Unknown: without device time, there is no telling what sets the pace."
    device, host = duration(result.device.median), duration(result.host.median)
    if result.device.mean > _SKEWED * result.device.median:
        device = f"{duration(result.device.mean)} (on average)"
    launches = plural(sum(kernel.count for kernel in result.kernels), "launch")
    sentences = {
        "device-bound": f"the GPU's {device} of work sets the pace.",
        "transfer-bound": f"copies take most of the GPU's {device}, and set the pace.",
        "sync-bound": f"host and GPU wait for each other, so {device} of GPU work takes {host}.",
        "launch-bound": f"the GPU waits while the host spends {host} on {launches}.",
        "host-bound": f"the GPU works for {device}, and waits for {host} of host code.",
        "unknown": f"the GPU works for {device} and waits for the host, for a reason not known.",
    }
    return f"{result.verdict.capitalize()}: {sentences.get(result.verdict, f'GPU busy {device}.')}"


def _slower_on_average(timing: Timing) -> bool:
    return timing.pipelined.median > _SKEWED * timing.wall.median


def _caveat(timing: Timing) -> str:
    if any(finding.code == "not-steady" for finding in timing.findings):
        return ", but that time is not steady"
    if _slower_on_average(timing):
        return f" as a rule, and {duration(timing.pipelined.median)} on average"
    return ""


def _checkup_conclusion(checkup: Checkup) -> str:
    if failed := sum(check.failed for check in checkup.checks):
        return f"Failed: {plural(failed, 'known duration')} read wrong; is the machine busy?"
    if skipped := sum(check.measured is None for check in checkup.checks):
        return f"Incomplete: {plural(skipped, 'check')} could not be measured; the rest read right."
    return f"Healthy: all {len(checkup.checks)} known durations read right."


def _wrap(lead: str, text: str, indent: int | None = None) -> list[str]:
    hanging = " " * (len(lead) if indent is None else indent)
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=hanging,
        break_on_hyphens=False,
    )


def _label(name: str) -> str:
    return f"  {printable(name)} ".ljust(_LABEL)


def _heading(timing: Timing) -> list[str]:
    name, setting = printable(timing.name), printable(f"{timing.hardware}, {timing.cache} cache")
    if len(name) + len(setting) + 2 <= WIDTH:
        return [f"{name}  {setting}"]
    return [*_wrap("", name), *_wrap("  ", setting)]


def _clocks(timing: Timing) -> Iterator[str]:
    clocks = {"wall": timing.wall}
    if timing.host != timing.wall:
        clocks |= {"host": timing.host, "pipelined": timing.pipelined}
    elif _slower_on_average(timing):
        clocks["pipelined"] = timing.pipelined
    if len(timing.devices) > 1 or (timing.devices and not timing.device):
        clocks |= timing.devices
    elif timing.device:
        clocks["device"] = timing.device
    longest = max(clock.median for clock in clocks.values())
    for name, clock in clocks.items():
        length = max(1, round(_BAR * clock.median / longest)) if longest else 0
        bar = f"{'█' * length:<{_BAR}}  " if len(clocks) > 1 else ""
        yield f"{_label(name)}{duration(clock.median):>8}  {bar}{_spread(clock)}"
    if timing.device is None:
        yield from _wrap(_label("device"), f"not measured: {timing.methods.get('device', '')}")
    yield f"{_label('first call')}{duration(timing.first_call):>8}"
    yield from _wrap(_label("method"), _method(timing))


def _spread(clock: Estimate) -> str:
    low, high = duration(clock.low), duration(clock.high)
    if low.split()[1] == high.split()[1]:
        low = low.split()[0]
    if len(clock.samples) == 1:
        return "1 sample"
    if len(clock.samples) < INTERVAL_BATCHES:
        return f"{low} to {high}, range of {len(clock.samples)}"
    # A median hides a cost that comes only now and then.
    mean = f", mean {duration(clock.mean)}" if clock.mean > _SKEWED * clock.median else ""
    return f"{low} to {high}{mean}"


def _method(timing: Timing) -> str:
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
        count, time = sum(k.count for k in hidden), sum(k.time for k in hidden)
        rows.append((f"{len(hidden)} more", number(count), duration(time), ""))
    last = max(len(row[3]) for row in rows)
    room = WIDTH - 22 - last
    for name, count_text, time_text, stream in rows:
        name = printable(name)
        name = name if len(name) <= room else name[: room - 3] + "..."
        figures = f"{count_text:>8}{time_text:>10}  {printable(stream):>{last}}"
        yield f"  {name:<{room}}{figures}".rstrip()


def _finding(finding: Finding) -> list[str]:
    return _wrap("! ", f"{finding.code}: {finding.message} {finding.remedy}")


def _facts(checkup: Checkup) -> Iterator[str]:
    yield "This machine"
    for name, fact in checkup.facts.items():
        yield from _wrap(_label(name), fact)
    yield f"{'Self-check':<40}{'known':>10}{'read':>10}"


def _check(check: Check) -> list[str]:
    name = f"  {printable(check.name):<38}"
    if check.measured is None:
        return _wrap(name, f"not measured: {check.method}", indent=4)
    outcome = "WRONG" if check.failed else "ok"
    return [f"{name}{duration(check.expected):>10}{duration(check.measured):>10}  {outcome}"]
