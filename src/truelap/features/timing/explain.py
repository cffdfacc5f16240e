"""The passes that `explain`, `flops`, `nbytes`, `sustain` and `threads` add to `bench`.

They come after the four clocks, which are therefore the same with and without them.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from truelap.core.errors import Unavailable
from truelap.core.estimate import Estimate
from truelap.core.log import progress
from truelap.core.units import duration
from truelap.features.kernels import replays
from truelap.features.kernels.analysis import bound_of
from truelap.features.timing import kernel_rates
from truelap.features.timing.caching import out_of_reach
from truelap.features.timing.demand import Demand, find_demand, with_measured
from truelap.features.timing.graph import measure_graph
from truelap.features.timing.memory import measure_memory
from truelap.features.timing.options import Options
from truelap.features.timing.result import Roofline, Timing
from truelap.features.timing.sustain import POWER_SETTLES, burst_and_sustained
from truelap.features.timing.threads import sample_threads
from truelap.features.timing.verdict import (
    compute_rate,
    impossible,
    is_possible,
    limit_on_device,
    memory_rate,
)
from truelap.measure.budget import Budget
from truelap.measure.device_clock import TracedCalls
from truelap.measure.gpu_work import grid_fill
from truelap.measure.passes import Passes
from truelap.measure.workload import Workload
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.results.verdicts import Bound
from truelap.system.environment import Ceilings
from truelap.trace.counters import Counters
from truelap.trace.kernel_table import launches_in, typical_call
from truelap.trace.model import Activity, Trace

_PYTORCHS_STREAMS = 32  # in PyTorch's pool for each GPU; further threads must share them
_COUNTING_A_LAUNCH = 1e-4  # seconds that it takes to count the operator behind a kernel
_FOR_COUNTING = 3  # calls or budgets, whichever are longer


def explain(timing: Timing, measured: Passes, options: Options) -> Timing:
    workload = measured.workload
    plan = Budget(float(options.budget), workload.backend.asynchronous)
    device = gpu_of(timing, workload)
    try:
        if options.threads > 1:
            progress(f"{options.threads} threads")
            timing = _with_threads(timing, workload, options)
        if options.explain and device:
            progress("memory")
            timing = _with_memory(timing, workload, device, plan)
            if timing.verdict == Bound.LAUNCH:
                progress("as a CUDA graph")
                timing = _with_graph(timing, workload, plan)
        if options.explain or options.flops is not None or options.nbytes is not None:
            progress("FLOPs and bytes")
            timing = _with_roofline(timing, measured, device, options)
            workload.backend.detach()  # CUPTI would slow the pass that follows
        if options.sustain is not None:  # last, as it leaves the GPU hot
            progress("sustained load")
            timing = _with_sustain(timing, workload, device, float(options.sustain))
    finally:
        if options.explain:
            workload.backend.detach()
        workload.backend.close()
    return timing


def gpu_of(timing: Timing, workload: Workload) -> str | None:
    """The NVIDIA GPU that `timing.device` is about, or the only one that could be meant."""
    named = next((name for name, time in timing.devices.items() if time == timing.device), None)
    in_use = [] if named else list(workload.backend.health())
    return named or (in_use[0] if len(in_use) == 1 else None)


def _extended(timing: Timing, key: str, method: str, *found: Finding, **parts: Any) -> Timing:
    methods = timing.methods | {key: method}
    return replace(timing, methods=methods, findings=(*timing.findings, *found), **parts)


def _with_threads(timing: Timing, workload: Workload, options: Options) -> Timing:
    threaded, on_own_stream = sample_threads(workload, int(options.threads), float(options.budget))
    if not workload.backend.asynchronous:
        method = "each thread calls again when its last call is done"
    elif on_own_stream:
        method = "each thread waits for its own stream, and then calls again"
        if options.threads > _PYTORCHS_STREAMS:
            method += f"; PyTorch has only {_PYTORCHS_STREAMS} streams to share among them"
    else:
        method = "the work left the threads' streams, so each waited for the whole GPU"
    return _extended(timing, "threaded", method, threaded=threaded)


def _with_memory(timing: Timing, workload: Workload, device: str, plan: Budget) -> Timing:
    memory = measure_memory(workload, device, plan.device_limit, timing.wall.median)
    method = "PyTorch's and CuPy's allocators"
    if memory.peak is None:
        method = "only PyTorch's and CuPy's allocators can be watched"
    count = memory.driver_allocations or 0
    found = [findings.allocates(allocations=count)] if count >= 0.5 else []
    return _extended(timing, "memory", method, *found, memory=memory)


def _with_graph(timing: Timing, workload: Workload, plan: Budget) -> Timing:
    if findings.synchronizes.among(timing.findings) and timing.wall.median > plan.device_limit:
        return _extended(timing, "graph", "the call waits for the GPU, which a graph cannot do")
    try:
        graph = measure_graph(workload, plan, timing)
    except Unavailable as error:
        return _extended(timing, "graph", str(error))
    return _extended(timing, "graph", "captured and replayed", graph=graph)


def _with_roofline(
    timing: Timing, measured: Passes, device: str | None, options: Options
) -> Timing:
    workload = measured.workload
    clock = timing.device if workload.backend.asynchronous else timing.wall
    if clock is None or len(timing.devices) > 1:
        reason = "the call uses several GPUs" if clock else "there is no device time"
        return _extended(timing, "roofline", reason)
    if timing.verdict == Bound.TRANSFER:
        return _extended(timing, "roofline", "the time goes to copies to or from the host")
    call = _typical(timing, measured)
    counters: dict[Activity, Counters] = {}
    if call and options.explain:
        replayed = replays.planned(call, float(options.budget))
        replays.read_in_a_call(workload, replayed)
        timing, counters = _extended(timing, "counters", replayed.note), replayed.counters
    elif call:
        timing = _extended(timing, "counters", "not read: they need explain=True.")
    card = timing.environment["gpus"].get(device, {})

    def with_limits(demand: Demand, ceilings: Ceilings | str) -> Timing:
        if not call:
            return timing
        known = None if isinstance(ceilings, str) else ceilings
        typical = kernel_rates.TypicalCall(call, demand, known, card, workload.cold, counters)
        method = "from each kernel's launch and roofline, and hardware counters if they were read"
        kernels = kernel_rates.explained(timing.kernels, typical)
        return _extended(timing, "limits", method, kernels=kernels)

    counting = _COUNTING_A_LAUNCH * launches_in(timing.kernels)
    is_given = options.flops is not None or options.nbytes is not None
    if not is_given and counting > _FOR_COUNTING * max(timing.wall.median, options.budget):
        needed = duration(counting / _FOR_COUNTING)
        reason = f"counting so many operators takes long; give flops, or a budget over {needed}"
        return _extended(with_limits(Demand(reason), reason), "roofline", reason)
    flops, nbytes = (None if n is None else float(n) for n in (options.flops, options.nbytes))
    demand = find_demand(workload, timing, flops, nbytes)
    demand = with_measured(demand, call, counters) if call else demand
    ceilings: Ceilings | str = "that needs an NVIDIA GPU"
    if device and (demand.flops or demand.traffic or demand.operators or counters):
        workload.backend.detach()  # CUPTI would slow the kernels that measure the ceilings
        try:
            ceilings = workload.backend.ceilings(device)
        except Unavailable as error:
            ceilings = str(error)
    return _with_rates(with_limits(demand, ceilings), measured, card, demand, ceilings, clock)


def _with_rates(
    timing: Timing,
    measured: Passes,
    card: Mapping[str, Any],
    demand: Demand,
    ceilings: Ceilings | str,
    clock: Estimate,
) -> Timing:
    workload = measured.workload
    seconds = clock.median or clock.mean
    compute = compute_rate(demand, seconds, ceilings)
    memory = memory_rate(demand, seconds, ceilings, card.get("l2_bytes", 0), workload.cold)
    # Then the replay did other work than the timed call, which is no mistake of the user's.
    compute = None if demand.measured_flops and compute and not is_possible(compute) else compute
    memory = None if demand.measured_bytes and memory and not is_possible(memory) else memory
    fill = None
    if card and isinstance(measured.device_pass, TracedCalls):
        fill = grid_fill(measured.device_pass, card["multiprocessors"])
    if not (compute or memory or fill):
        return _extended(timing, "roofline", demand.covers)
    found = Roofline(compute, memory, fill)
    verdict = timing.verdict
    if verdict == Bound.DEVICE:
        of_kernels = None if any(impossible(found)) else bound_of(timing.kernels)
        verdict = of_kernels or limit_on_device(found)
    warnings = [
        findings.above_ceiling(
            rate=rate.per_second, unit=unit, share=rate.share or 0, ceiling_name=rate.ceiling_name
        )
        for rate, unit in impossible(found)
    ]
    if verdict == Bound.MEMORY:  # tensor cores would not help
        kept = (f for f in timing.findings if f.code != findings.slow_precision.code)
        timing = replace(timing, findings=tuple(kept))
    if not findings.cached_result.among(timing.findings):
        warnings += islice(out_of_reach(found, on_cpu=not workload.backend.asynchronous), 1)
    return _extended(timing, "roofline", demand.covers, *warnings, roofline=found, verdict=verdict)


def _typical(timing: Timing, measured: Passes) -> Trace | None:
    traced = measured.device_pass
    return (
        typical_call(traced.calls) if isinstance(traced, TracedCalls) and timing.kernels else None
    )


def _with_sustain(timing: Timing, workload: Workload, device: str | None, seconds: float) -> Timing:
    burst, sustained = burst_and_sustained(workload, timing.pipelined.median, seconds, device)
    method = f"the first 10 ms after a rest, and the second half of {duration(seconds)}"
    if sustained.watts is None:
        if device is None:
            reason = "only NVIDIA GPUs report it"
        elif not workload.back_to_back:
            reason = "it would include setup and cache flushes"
        elif seconds < 2 * POWER_SETTLES:
            reason = f"NVML's reading lags, so set sustain to {duration(2 * POWER_SETTLES)} or more"
        else:
            reason = "NVML does not report it"
        method += f"; power not measured: {reason}"
    return _extended(timing, "sustained", method, burst=burst, sustained=sustained)
