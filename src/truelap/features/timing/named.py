"""The causes with names that apply to one callable."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import replace

from truelap.backends import debug_modes, pytorch
from truelap.backends.pytorch import modes
from truelap.features.causes import growth, naming
from truelap.features.timing.result import Timing
from truelap.introspect import holders
from truelap.introspect.objects import named_parts
from truelap.introspect.overheads import DEBUGGING, Overhead
from truelap.introspect.source_lines import USER, owner_of
from truelap.measure.passes import Passes
from truelap.measure.strain import vitals_now
from truelap.measure.workload import time_calls
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.system import cpu
from truelap.system.host_memory import spare_bytes

_SUSPECT = 1 / 32  # of the least growth that counts; with this much, more calls are made to tell
_ROUNDS = 4  # of those calls, each of which must add its share


def with_causes(timing: Timing, measured: Passes, budget: float) -> Timing:
    strain, wall = measured.strain, timing.wall.median
    if not strain:
        return timing
    kernels = [kernel.full_name for kernel in timing.kernels]
    causes = strain.failed_guard, kernels, modes.tunes_convolutions()
    found = list(naming.about_overheads(strain.spent, strain.seconds, *causes))
    # These costs are given for one call.
    planning = {findings.shape_search.code: Overhead(min(strain.planning, timing.host.mean))}
    found += naming.about_overheads(planning, timing.wall.mean, *causes)
    active = debug_modes.active(measured.workload.backend.asynchronous)
    debugging = wall * strain.spent.get(DEBUGGING, Overhead()).time / strain.seconds
    if debug_modes.BLOCKING_LAUNCHES in active and timing.device:
        debugging += max(0.0, min(timing.device.median, wall - timing.device.median))
    found += naming.about_debugging(active, debugging, wall)
    before, after = strain.around_wall
    retries = {findings.allocator_retries.code: Overhead(0.0, after.retries - before.retries)}
    found += naming.about_overheads(retries, wall, *causes)
    threads, cores = pytorch.thread_count() or 1, cpu.cores()
    if share := naming.share_queued(before, after, threads, cores):
        found += [
            findings.oversubscribed(threads=threads, cores=cores, time=share * wall, share=share)
        ]
    found += _about_memory(measured, timing, budget, growth.unexplained(found))
    return replace(timing, findings=(*timing.findings, *found))


def _about_memory(
    measured: Passes, timing: Timing, budget: float, memories: list[str]
) -> Iterator[Finding]:
    assert measured.strain
    workload, (before, after) = measured.workload, measured.strain.around_wall
    for memory in memories:
        least = growth.LEAST_GROWTH[memory]
        grown = growth.bytes_in(after, memory) - growth.bytes_in(before, memory)
        if grown < _SUSPECT * least:
            continue
        # Enough calls to show the growth, but no more, as the memory may be nearly gone.
        wanted = least / _ROUNDS / grown * (after.done - before.done)
        affordable = budget / _ROUNDS / timing.pipelined.median
        calls, reached = math.ceil(min(wanted, affordable)), list(named_parts("", workload.fn))
        variables = [(name.lstrip("."), part) for name, part in reached if name]
        variables += [
            ("fn", workload.fn),
            *((f"args[{i}]", a) for i, a in enumerate(workload.args)),
        ]
        census, spans = holders.census(variables), []
        for _ in range(_ROUNDS if affordable >= 1 else 2):
            first = vitals_now(workload, 0)
            for _ in range(calls):
                time_calls(workload)
            spans.append((first, vitals_now(workload, calls)))
            if growth.bytes_in(spans[-1][1], memory) <= growth.bytes_in(first, memory):
                break
        if found := growth.steady_growth([(before, after), *spans], memory):
            more = round(found.per_step * calls * len(spans))
            code = (part.__code__ for _, part in reached if inspect.isfunction(part))
            own = [each for each in code if owner_of(each.co_filename) == USER]
            holder = holders.that_grew(census, holders.census(variables), more, own)
            card: dict[str, int] = next(iter(timing.environment["gpus"].values()), {})
            limit = (
                card.get("memory_bytes") if memory == growth.GPU else found.in_use + spare_bytes()
            )
            yield from growth.about_growth(found, "call", limit, holder)
