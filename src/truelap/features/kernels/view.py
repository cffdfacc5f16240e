"""How kernels' launches and limits are shown, in the reports of `bench` and `compare`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from truelap.core.units import amount, duration, number, percent, plural, times
from truelap.render.blocks import Block, Facts, Row, Table
from truelap.render.text import shortened
from truelap.results.verdicts import BOUND_BY_LIMIT, Bound
from truelap.trace.kernel_table import Kernel
from truelap.trace.limits import CEILINGS, Limit

_MATTERS = 0.1  # share of the kernels' time; mending a smaller kernel gains little
_MOST_SHOWN = 3  # kernels, so that the report stays short; the result has all
_LONGEST_NAME = 50  # characters of a kernel's name that fit beside its figures
_WORTH_SAYING = 1.05  # times as fast
_BUSIEST = 3  # units whose utilization is shown
_OTHER_UTILIZATION = 0.05  # share of a peak; two replays of one kernel differ by less
_WORDS = {
    Limit.DRAM: "DRAM bandwidth",
    Limit.L2: "L2 bandwidth",
    Limit.MEMORY: "DRAM or L2 bandwidth",
    Limit.L1: "L1 bandwidth",
    Limit.SHARED_MEMORY: "shared memory's bandwidth",
    Limit.INTEGER: "the integer pipe",
    Limit.SPECIAL_FUNCTIONS: "the pipe for special functions",
    Limit.ISSUE: "the issue of instructions",
    Limit.FP32: "the FP32 pipe",
    Limit.FP64: "float64 arithmetic",
    Limit.TENSOR_CORES: "the tensor cores",
    Limit.ARITHMETIC: "arithmetic",
    Limit.NO_TENSOR_CORES: "float32 arithmetic without tensor cores",
    Limit.LAYOUT: "a change of layout that only cuDNN needs",
    Limit.TOO_SHORT: "the fixed cost of a kernel",
    Limit.FEW_BLOCKS: "too few blocks",
    Limit.PARTIAL_WAVE: "a partial last wave of blocks",
    Limit.UNEVEN_BLOCKS: "blocks of uneven length",
    Limit.HOST_MEMORY: "access to the host's memory",
    Limit.PARTIAL_WARPS: "warps that are partly empty",
    Limit.LOW_OCCUPANCY: "low occupancy",
    Limit.LOCAL_MEMORY: "local memory",
    Limit.UNCOALESCED: "uncoalesced access",
    Limit.BANK_CONFLICTS: "bank conflicts",
    Limit.ATOMICS: "atomics",
    Limit.DIVERGENCE: "divergence",
    Limit.ACCIDENTAL_FLOAT64: "float64 arithmetic on narrower data",
    Limit.LATENCY: "latency",
}
_UNITS: dict[str, str] = {
    Limit.DRAM: "DRAM",
    Limit.L2: "L2",
    Limit.L1: "L1",
    Limit.SHARED_MEMORY: "shared memory",
    Limit.TENSOR_CORES: "tensor cores",
    Limit.FP32: "FP32 pipe",
    Limit.FP64: "FP64 pipe",
    Limit.INTEGER: "integer pipe",
    Limit.SPECIAL_FUNCTIONS: "special functions",
    Limit.ISSUE: "instruction issue",
}
_OF_THE_GRID = "{blocks} can keep {share} of {multiprocessors} multiprocessors busy"
_EVIDENCE: dict[Limit | None, str] = {
    Limit.LAYOUT: "",
    Limit.TOO_SHORT: "a launch runs for only {seconds}",
    Limit.FEW_BLOCKS: _OF_THE_GRID,
    Limit.PARTIAL_WAVE: _OF_THE_GRID,
    Limit.UNEVEN_BLOCKS: "the mean multiprocessor works {share} as long as the busiest",
    Limit.PARTIAL_WARPS: "a block of {threads} threads uses {share} of its warps",
    Limit.LOW_OCCUPANCY: "a multiprocessor holds only {warps} of its warps, capped by {cap}",
    Limit.LOCAL_MEMORY: "each thread has {local_bytes} there ({cause}), and {registers} registers",
    Limit.UNCOALESCED: "a warp's access moves {sectors} sectors of 32 B, and uses {share} of them",
    Limit.BANK_CONFLICTS: "they take {share} of shared memory's cycles",
    Limit.ATOMICS: "they are {share} of the accesses to L2",
    Limit.DIVERGENCE: "on average {lanes} of a warp's 32 threads are active",
    Limit.ACCIDENTAL_FLOAT64: "each float64 instruction comes with {conversions} conversions",
    Limit.LATENCY: "no unit passes {of_peak} of its peak, at an occupancy of {occupancy}",
}
# For other evidence, by a figure that it has.
_EVIDENCE_WITH = {
    "times_needed": "{of_peak} of its peak, but it moves {times_needed} the bytes that it needs",
    "local_share": "it takes {local_share} of the traffic in L1",
    "per_second": "{per_second}, {share} of its ceiling ({ceiling_name})",
}
_NOT_KNOWN = "not known"
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "blocks": ("blocks", number),
    "threads": ("threads in a block", number),
    "registers": ("registers for a thread", number),
    "shared_bytes": ("shared memory for a block", lambda size: amount(size, "B")),
    "local_bytes": ("local memory for a thread", lambda size: amount(size, "B")),
    "occupancy": ("highest occupancy", percent),
    "waves": ("waves of blocks", number),
}


def limits(kernels: Sequence[Kernel], counters: str | None) -> Iterator[Block]:
    """The kernels that matter. `counters` says whether hardware counters were read."""
    total = sum(kernel.time for kernel in kernels)
    shown = that_matter(kernels)[:_MOST_SHOWN]
    for kernel in shown:
        operator = f", in {kernel.operator}" if kernel.operator else ""
        yield facts(
            kernel, f"{label(kernel)}{operator}: {percent(kernel.time / total)} of the time"
        )
    yield from about_counters(shown, counters)


def that_matter(kernels: Sequence[Kernel]) -> list[Kernel]:
    total = sum(kernel.time for kernel in kernels)
    return [each for each in kernels if each.blocks and each.time >= _MATTERS * total > 0]


def facts(kernel: Kernel, title: str) -> Facts:
    busiest = Counter(kernel.utilization).most_common(_BUSIEST)
    shares = ", ".join(f"{_UNITS.get(unit, unit)} {share:.0%}" for unit, share in busiest)
    lines = {"launch": _launch(kernel), "of peak": shares or None, "limit": _limit(kernel)}
    return Facts([*lines.items(), ("remedy", _remedy(kernel))], title)


def about_counters(shown: Sequence[Kernel], note: str | None) -> Iterator[Block]:
    """Counters are worth a line only if they could add to what is shown."""
    unsure = (k for k in shown if k.limit in (None, *CEILINGS) and not k.is_done)
    if note and any(not kernel.utilization for kernel in unsure):
        yield Facts([("counters", f"Hardware counters can show more limits, and were {note}")])


def _remedy(kernel: Kernel) -> str | None:
    if kernel.is_done or not (kernel.remedy and kernel.gain and kernel.gain >= _WORTH_SAYING):
        return kernel.remedy
    gain = f"can make the call's GPU work at most {times(kernel.gain)} as fast."
    if kernel.limit in CEILINGS:
        return f"Tuning it {gain} {kernel.remedy}"
    return f"{kernel.remedy} That {gain}"


def main_limit(kernels: Sequence[Kernel], verdict: Bound) -> str | None:
    """For the verdict's sentence: the limit with most time. None if most time has none."""
    total, by_limit = sum(kernel.time for kernel in kernels), defaultdict[Limit, float](float)
    for kernel in kernels:
        if kernel.limit and verdict in (Bound.DEVICE, BOUND_BY_LIMIT.get(kernel.limit)):
            by_limit[kernel.limit] += kernel.time
    if sum(by_limit.values()) <= total / 2:
        return None
    limit = max(by_limit, key=by_limit.__getitem__)
    return f"{percent(by_limit[limit] / total)} of it is limited by {_WORDS.get(limit, limit)}"


def differences(before: Kernel, after: Kernel) -> Iterator[Block]:
    """The figures in which two kernels' launches differ."""
    rows = []
    for figure, (heading, text) in _FIGURES.items():
        pair = getattr(before, figure), getattr(after, figure)
        if None not in pair and text(pair[0]) != text(pair[1]):
            rows.append(Row(heading, list(map(text, pair))))
    for unit in (unit for unit in before.utilization if unit in after.utilization):
        shares = before.utilization[unit], after.utilization[unit]
        if max(shares) - min(shares) >= _OTHER_UTILIZATION:
            rows.append(Row(f"{_UNITS.get(unit, unit)}, of its peak", [f"{s:.0%}" for s in shares]))
    if before.limit != after.limit:
        rows.append(Row("limit", [kernel.limit or _NOT_KNOWN for kernel in (before, after)]))
    if rows:
        yield Table("The longest kernel's launch", rows, ["before", "after"])


def label(kernel: Kernel) -> str:
    return kernel.description or shortened(kernel.name, _LONGEST_NAME)


def _launch(kernel: Kernel) -> str:
    parts = [f"{plural(kernel.blocks or 0, 'block')} of {plural(kernel.threads or 0, 'thread')}"]
    parts += [plural(kernel.registers, "register")] if kernel.registers else []
    for size, where in ((kernel.shared_bytes, "shared"), (kernel.local_bytes, "local")):
        parts += [f"{amount(size, 'B')} {where}"] if size else []
    if kernel.occupancy is not None:
        cap = f", capped by {kernel.occupancy_cap}" if kernel.occupancy < 1 else ""
        parts += [f"occupancy at most {percent(kernel.occupancy)}{cap}"]
    return ", ".join(parts)


def _limit(kernel: Kernel) -> str:
    unit = str(kernel.evidence.get("unit", ""))
    texts: dict[str, Callable[[float], str]] = {
        **dict.fromkeys(("share", "local_share", "of_peak", "occupancy"), "{:.0%}".format),
        **dict.fromkeys(("sectors", "lanes", "conversions"), "{:.1f}".format),
        "blocks": lambda count: plural(count, "block"),
        "times_needed": times,
        "seconds": duration,
        "per_second": lambda rate: amount(rate, unit),
        "local_bytes": lambda size: amount(size, "B"),
    }
    shown = defaultdict[str, str](lambda: "?")  # a later release's file may have other figures
    for key, value in kernel.evidence.items():
        is_figure = type(value) in (int, float) and 0 <= value < 1e30
        shown[key] = texts.get(key, number)(value) if is_figure else str(value)
    usual = _EVIDENCE.get(kernel.limit, "{of_peak} of its peak" if "of_peak" in shown else "")
    template = next((_EVIDENCE_WITH[key] for key in _EVIDENCE_WITH if key in shown), usual)
    evidence = template.format_map(shown)
    words = _WORDS.get(kernel.limit, kernel.limit) if kernel.limit else _NOT_KNOWN
    return f"{words}: {evidence}" if evidence else words
