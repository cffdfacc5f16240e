"""The passes that `explain`, `flops`, `nbytes`, `sustain` and `threads` add to `bench`.

They come after the four clocks, which are therefore the same with and without them.
"""

from dataclasses import replace
from typing import Any

from truelap.backends.backend import Unavailable
from truelap.core.units import duration
from truelap.features.timing import diagnosis, roofline
from truelap.features.timing.demand import find_demand
from truelap.features.timing.graph import measure_graph
from truelap.features.timing.memory import measure_memory
from truelap.features.timing.options import Options
from truelap.features.timing.result import Timing
from truelap.features.timing.result_parts import Roofline
from truelap.features.timing.sustain import POWER_SETTLES, burst_and_sustained
from truelap.features.timing.threads import sample_threads
from truelap.features.timing.verdict import limit_on_device
from truelap.measure.budget import Plan
from truelap.measure.device_clock import Traced
from truelap.measure.gpu_work import grid_fill
from truelap.measure.passes import Measured, Progress
from truelap.measure.workload import Job
from truelap.results.base import Finding
from truelap.results.ceilings import Ceilings

_PYTORCHS_STREAMS = 32


def explain(timing: Timing, measured: Measured, options: Options, progress: Progress) -> Timing:
    job = measured.job
    plan, device = Plan(float(options.budget), job.backend.asynchronous), gpu_of(timing, job)
    try:
        if options.threads > 1:
            progress(f"{options.threads} threads")
            timing = _with_threads(timing, job, options)
        if options.explain and device:
            progress("memory")
            timing = _with_memory(timing, job, device, plan)
            if timing.verdict == "launch-bound":
                progress("as a CUDA graph")
                timing = _with_graph(timing, job, plan)
            job.backend.detach()  # before any further clock
        if options.explain or options.flops is not None or options.nbytes is not None:
            progress("FLOPs and bytes")
            timing = _with_roofline(timing, measured, device, options)
        if options.sustain is not None:  # last, as it leaves the GPU hot
            progress("sustained load")
            timing = _with_sustain(timing, job, device, float(options.sustain))
    finally:
        if options.explain:
            job.backend.detach()
        job.backend.close()
    return timing


def gpu_of(timing: Timing, job: Job) -> str | None:
    """The NVIDIA GPU that `timing.device` is about, or the only one that could be meant."""
    named = next((name for name, time in timing.devices.items() if time == timing.device), None)
    in_use = [] if named else list(job.backend.health())
    return named or (in_use[0] if len(in_use) == 1 else None)


def _extended(timing: Timing, key: str, method: str, *found: Finding, **parts: Any) -> Timing:
    methods = timing.methods | {key: method}
    return replace(timing, methods=methods, findings=(*timing.findings, *found), **parts)


def _with_threads(timing: Timing, job: Job, options: Options) -> Timing:
    threaded, on_own_stream = sample_threads(job, int(options.threads), float(options.budget))
    if not job.backend.asynchronous:
        method = "each thread calls again when its last call is done"
    elif on_own_stream:
        method = "each thread waits for its own stream, and then calls again"
        if options.threads > _PYTORCHS_STREAMS:
            method += f"; PyTorch has only {_PYTORCHS_STREAMS} streams to share among them"
    else:
        method = "the work left the threads' streams, so each waited for the whole GPU"
    return _extended(timing, "threaded", method, threaded=threaded)


def _with_memory(timing: Timing, job: Job, device: str, plan: Plan) -> Timing:
    memory = measure_memory(job, device, plan.device_limit)
    method = "PyTorch's and CuPy's allocators"
    if memory.peak is None:
        method = "only PyTorch's and CuPy's allocators can be watched"
    return _extended(timing, "memory", method, *diagnosis.about_memory(memory), memory=memory)


def _with_graph(timing: Timing, job: Job, plan: Plan) -> Timing:
    try:
        graph = measure_graph(job, plan, timing)
    except Unavailable as error:
        return _extended(timing, "graph", str(error))
    return _extended(timing, "graph", "captured and replayed", graph=graph)


def _with_roofline(
    timing: Timing, measured: Measured, device: str | None, options: Options
) -> Timing:
    job = measured.job
    clock = timing.device if job.backend.asynchronous else timing.wall
    if clock is None or len(timing.devices) > 1:
        reason = "the call uses several GPUs" if clock else "there is no device time"
        return _extended(timing, "roofline", reason)
    if timing.verdict == "transfer-bound":
        return _extended(timing, "roofline", "the time goes to copies to or from the host")
    flops, nbytes = (None if n is None else float(n) for n in (options.flops, options.nbytes))
    demand = find_demand(job, timing, flops, nbytes)
    ceilings: Ceilings | str = "only NVIDIA GPUs have them"
    if device and (demand.flops or demand.traffic):
        try:
            ceilings = job.backend.ceilings(device)
        except Unavailable as error:
            ceilings = str(error)
    card = timing.environment["gpus"].get(device, {})
    seconds = clock.median or clock.mean
    traced = measured.device_pass
    found = Roofline(
        roofline.compute_rate(demand, seconds, ceilings),
        roofline.memory_rate(demand, seconds, ceilings, card.get("l2_bytes", 0), job.cold),
        grid_fill(traced, card["multiprocessors"]) if card and isinstance(traced, Traced) else None,
    )
    if not (found.compute or found.memory or found.fill):
        return _extended(timing, "roofline", demand.covers)
    verdict = limit_on_device(found) if timing.verdict == "device-bound" else timing.verdict
    warnings = diagnosis.about_rates(found)
    return _extended(timing, "roofline", demand.covers, *warnings, roofline=found, verdict=verdict)


def _with_sustain(timing: Timing, job: Job, device: str | None, seconds: float) -> Timing:
    burst, sustained = burst_and_sustained(job, timing.pipelined.median, seconds, device)
    method = f"the first 10 ms after a rest, and the second half of {duration(seconds)}"
    if sustained.watts is None:
        if device is None:
            reason = "only NVIDIA GPUs report it"
        elif not job.back_to_back:
            reason = "it would include setup and cache flushes"
        elif seconds < 2 * POWER_SETTLES:
            reason = f"NVML trails the load, so sustain for {duration(2 * POWER_SETTLES)} or more"
        else:
            reason = "NVML does not report it"
        method += f"; power not measured: {reason}"
    return _extended(timing, "sustained", method, burst=burst, sustained=sustained)
