"""When an overhead, a debugging mode or too many threads deserve a finding."""

import math
from collections.abc import Iterable, Iterator, Mapping

from truelap.backends.debug_modes import ANOMALY_DETECTION, BLOCKING_LAUNCHES
from truelap.introspect.overheads import Overhead
from truelap.introspect.vitals import Vitals
from truelap.results import findings
from truelap.results.findings import Finding

_WORTH_NAMING = 0.05  # of the time
_WORTH_PLANNING = 0.1  # of the time; it is estimated from a few traced steps, so it must be clearer
_AGAIN_AND_AGAIN = 3  # times; validation and a short last batch make a healthy model compile twice
_CROWDED = 0.1  # of the time that a thread waits for a core, and of the CPU time that others use


def about_overheads(
    spent: Mapping[str, Overhead],
    total: float,
    guard: str | None,
    kernels: Iterable[str],
    searches: bool,
) -> Iterator[Finding]:
    """`spent` is by finding code, out of `total` seconds. `searches` is `cudnn.benchmark`.

    `kernels` are the names of those in the calls or steps for which cuDNN has planned.
    """

    def cost(kind: findings.FindingKind[...]) -> tuple[float, int, float]:
        time, times = spent.get(kind.code, Overhead())
        return time, times, min(1.0, time / total) if total else 0.0

    time, times, share = cost(findings.recompiling)
    if times >= _AGAIN_AND_AGAIN and share >= _WORTH_NAMING:
        yield findings.recompiling(count=times, guard=guard, time=time, share=share)
    time, times, share = cost(findings.gc_pauses)
    if times >= _AGAIN_AND_AGAIN and share >= _WORTH_NAMING:
        yield findings.gc_pauses(count=times, time=time, share=share)
    time, times, share = cost(findings.allocator_retries)
    if times >= _AGAIN_AND_AGAIN:
        yield findings.allocator_retries(count=times, time=time or None, share=share or None)
    time, times, share = cost(findings.shape_search)
    if share >= _WORTH_PLANNING:
        attends = any("cudnn" in name and "sdpa" in name for name in kernels)
        work = "attention" if attends else "convolutions"
        yield findings.shape_search(work=work, benchmark=searches, time=time, share=share)


def about_debugging(modes: Mapping[str, str], time: float, total: float) -> Iterator[Finding]:
    """Only two modes have a cost that shows while they are on."""
    if modes:
        is_measured = time > 0 and bool(modes.keys() & {ANOMALY_DETECTION, BLOCKING_LAUNCHES})
        yield findings.debug_mode(
            modes=dict(modes),
            time=time if is_measured else None,
            share=min(1.0, time / total) if is_measured and total else None,
        )


def share_queued(first: Vitals, last: Vitals, threads: int, cores: float) -> float:
    """The share of the time that too many threads have kept the calling one from a core, or 0.

    Threads that the program's operators are too small to use take no core, and do no harm.
    """
    elapsed, cpu = last.time - first.time, last.cpu - first.cpu
    if threads <= math.ceil(cores) or elapsed <= 0:
        return 0.0
    others_run = cpu - (last.own_cpu - first.own_cpu) > _CROWDED * max(cpu, elapsed * min(1, cores))
    share = min(1.0, (last.queued - first.queued) / elapsed)
    return share if others_run and share >= _CROWDED else 0.0
