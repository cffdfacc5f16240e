"""Whether memory grows without end, and when it will run out."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from truelap.introspect.holders import Holder
from truelap.introspect.vitals import Vitals
from truelap.results import findings
from truelap.results.findings import Finding

HOST, GPU = "host", "GPU"
# Bytes. The GPU's count is exact, while the host's includes what malloc keeps for later.
LEAST_GROWTH = {HOST: 48 << 20, GPU: 16 << 20}
_STRETCHES = 5  # of the readings; a cache that fills up stops growing before the last
_FEWEST_READINGS = 10  # two in each stretch
_EVEN = 0.3  # of the mean rate; each stretch must grow at least this fast
_HARMLESS = 90 * 86_400  # seconds; memory that lasts this long outlasts the run


class Growth(NamedTuple):
    memory: str  # HOST or GPU
    per_step: float  # bytes in a step or a call
    per_second: float
    in_use: int


def unexplained(found: Sequence[Finding]) -> list[str]:
    """The memories to look at. Compiling and planning keep host memory, which ends with them."""
    is_explained = findings.recompiling.among(found) or findings.shape_search.among(found)
    return [GPU] if is_explained else [HOST, GPU]


def bytes_in(vitals: Vitals, memory: str) -> int:
    return vitals.gpu_bytes if memory == GPU else vitals.host_bytes


def growth_of(readings: Sequence[Vitals], memory: str) -> Growth | None:
    """Growth that lasts to the end, of the whole run or of its later part.

    It goes by the lowest reading of each stretch, so what is freed after an epoch does not count.
    """
    earlier_peak = 0
    while len(readings) >= _FEWEST_READINGS:
        ends = [i * len(readings) // _STRETCHES for i in range(_STRETCHES + 1)]
        lows = [min(readings[a:b], key=lambda r: bytes_in(r, memory)) for a, b in pairwise(ends)]
        found = steady_growth(list(pairwise(lows)), memory)
        if found and found.in_use > earlier_peak + LEAST_GROWTH[memory]:
            return found._replace(in_use=bytes_in(readings[-1], memory))
        earlier, readings = readings[: len(readings) // 2], readings[len(readings) // 2 :]
        earlier_peak = max(earlier_peak, *(bytes_in(reading, memory) for reading in earlier))
    return None


def steady_growth(spans: Sequence[tuple[Vitals, Vitals]], memory: str) -> Growth | None:
    """The growth over the spans between these pairs of readings, if each of them has its share."""
    grown = [bytes_in(last, memory) - bytes_in(first, memory) for first, last in spans]
    steps = [last.done - first.done for first, last in spans]
    seconds = sum(last.time - first.time for first, last in spans)
    if sum(grown) < LEAST_GROWTH[memory] or min(steps) <= 0 or seconds <= 0:
        return None
    rate = sum(grown) / sum(steps)
    if any(more < _EVEN * rate * count for more, count in zip(grown, steps, strict=True)):
        return None
    return Growth(memory, rate, sum(grown) / seconds, bytes_in(spans[-1][1], memory))


def about_growth(
    growth: Growth, unit: str, limit: int | None, holder: Holder | None
) -> list[Finding]:
    left = max(0, limit - growth.in_use) / growth.per_second if limit else None
    fits = holder and holder.most_bytes and limit and holder.most_bytes < limit - growth.in_use
    if fits or (left and left > _HARMLESS):
        return []
    finding = findings.memory_growing(
        memory=growth.memory,
        unit=unit,
        rate=growth.per_step,
        per_second=growth.per_second,
        runs_out_in=left,
        holder=holder and holder.name,
        keeps_graph=bool(holder and holder.keeps_graph),
        line=holder and holder.line,
    )
    return [finding]
