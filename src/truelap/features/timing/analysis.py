"""From the passes of `bench` to its result and its findings."""

from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import median

from truelap.core.estimate import Estimate, estimate
from truelap.core.stats.series import INTERVAL_BATCHES, batch_means, drift
from truelap.features.timing.result import Instrument, Timing
from truelap.features.timing.verdict import verdict
from truelap.measure.device_clock import TracedCalls
from truelap.measure.gpu_work import NO_GPU_WORK, GpuWork, summarise
from truelap.measure.host_clock import STEADY_WITHIN, Samples
from truelap.measure.passes import Passes
from truelap.measure.sync_lines import WaitsByLine
from truelap.measure.warmup import Warmup
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.results.verdicts import LIMITED_BY_GPU, Bound
from truelap.system import environment
from truelap.system.nvml import POWER_CAP, Health
from truelap.trace import timeline
from truelap.trace.kernel_table import Kernel, launches_in, typical_call, with_launches
from truelap.trace.tensor_cores import on_busiest_gpu, slow_float32_share

_FEW_SAMPLES = 5  # with fewer, a couple of outliers decide the median
_GROWTH = 2  # ratio of wall time to the early warm-up's; noise does not double a time
_SMALLEST_USEFUL_BUDGET = 0.01  # seconds; the least to advise, as the passes have fixed costs
_THROTTLED_BELOW = 0.95  # share of the top SM clock; a smaller drop hardly changes a time
_DEVICE_JITTER = 1e-6  # seconds of noise in one kernel's traced time
_TRACED_WITHIN = 1.1  # ratio of traced to pipelined time that noise between passes can explain


def conclude(measured: Passes, name: str) -> Timing:
    workload, samples, traced = measured.workload, measured.samples, measured.device_pass
    wall, host = estimate(samples.wall), estimate(samples.host)
    pipelined = estimate(measured.pipelined) if measured.pipelined else None
    work = GpuWork("device='cpu' was asked for" if workload.device == "cpu" else NO_GPU_WORK)
    if traced is not None:
        work = summarise(traced, wall.median - host.median)
    busy, device_method = work.pick(workload.device)
    device = estimate(busy) if busy else None
    if device:
        bound = verdict(work, device.mean, host, pipelined.median if pipelined else None)
    else:
        bound = Bound.UNKNOWN if workload.backend.asynchronous else Bound.CPU
    conditions = measured.conditions
    gpus = conditions.environment["gpus"] if workload.backend.asynchronous else {}
    in_use = [label for label in gpus if label in work.busy] or list(gpus)
    health = {label: state for label, state in conditions.health.items() if label in in_use}
    mostly_idle = bool(device and device.mean < (pipelined or wall).median / 2)
    too_high = _about_traced_time(device, pipelined, work.kernels) if device and pipelined else ()
    instrument = Instrument.EVENTS if work.untraceable else Instrument.CUPTI
    kernels, slow_share = work.kernels, None
    if isinstance(traced, TracedCalls) and kernels:
        kernels = with_launches(kernels, typical_call(traced.calls), gpus)
    if device and bound in LIMITED_BY_GPU:  # or else faster kernels would only wait longer
        per_call = max((pipelined or wall).median, device.mean)
        cards = {label: gpus[label] for label in in_use}
        slow_share = slow_float32_share(on_busiest_gpu(work.kernels), per_call, cards)
    return Timing(
        name=name,
        wall=wall,
        host=host,
        pipelined=pipelined or estimate(batch_means(samples.wall, INTERVAL_BATCHES)),
        device=device,
        first_call=measured.first_call,
        verdict=bound,
        hardware=environment.hardware(conditions.environment, in_use),
        cache="cold" if workload.cold else "warm",
        devices={label: estimate(times) for label, times in work.busy.items()},
        kernels=kernels,
        timeline=timeline.of_call(traced.calls) if isinstance(traced, TracedCalls) else None,
        methods=_host_methods(measured) | {"device": device_method},
        instrument=instrument if device else None,
        batch=samples.batch,
        still_attached=measured.still_attached,
        warmup=tuple(measured.warmup.times),
        host_pace=samples.host_pace,
        span=measured.span,
        findings=(
            *_about_sampling(measured, busy),
            *too_high,
            *_about_threads(samples.left_threads, conditions.gil_wait),
            *_about_work(work, measured.waiting_lines),
            *([findings.slow_precision(share=slow_share)] if slow_share else []),
            *_about_health(health, mostly_idle),
        ),
        environment=conditions.environment,
    )


def _host_methods(measured: Passes) -> dict[str, str]:
    clock = "the host's clock"
    if measured.samples.batch > 1:
        clock += f", over batches of {measured.samples.batch} calls"
    if measured.still_attached:
        clock += f", with CUPTI still attached ({measured.still_attached})"
    if measured.pipelined:
        pipelined = f"{clock}, over blocks of calls with no wait between them"
    elif measured.workload.asynchronous and not measured.workload.back_to_back:
        pipelined = "means of wall time, as setup or a cache flush keeps calls from overlapping"
    else:
        pipelined = "means of wall time, as each call's work is done when it returns"
    waited = ", until all work is done" if measured.workload.asynchronous else ""
    return {"wall": clock + waited, "host": clock, "pipelined": pipelined}


def _about_sampling(measured: Passes, device: Sequence[float] | None) -> Iterator[Finding]:
    if changed := measured.conditions.changed_inputs:
        yield findings.input_mutated(inputs=changed)
    if kind := measured.workload.unread:
        yield findings.lazy_result(kind=kind)
    samples = measured.samples
    yield from islice(_unsteadiness(samples, device, measured.warmup), 1)
    if len(samples.wall) < _FEW_SAMPLES:
        enough = max(30 * samples.cost, _SMALLEST_USEFUL_BUDGET)
        yield findings.few_samples(samples=len(samples.wall), budget_needed=enough)


def _unsteadiness(
    samples: Samples, device: Sequence[float] | None, warmup: Warmup
) -> Iterator[Finding]:
    if warmup.endless:
        yield findings.not_steady(still_doing=list(warmup.endless))
    wall, wall_drift = median(samples.wall), samples.code_drift
    if abs(wall_drift) > STEADY_WITHIN:
        yield findings.not_steady(clock="wall", change=wall_drift)
    # Linear growth looks ever smaller within one pass, so compare with the early warm-up too.
    if wall_drift > 0 and warmup.times:
        early = median(warmup.times[: len(warmup.times) // 5 + 1])
        if wall > _GROWTH * early:
            yield findings.not_steady(warmup_time=early)
    if not device:
        return
    busy, device_drift = median(device), drift(device)
    if abs(device_drift) > STEADY_WITHIN and abs(device_drift) * busy > _DEVICE_JITTER:
        yield findings.not_steady(clock="device", change=device_drift)
    if busy > (1 + STEADY_WITHIN) * wall:
        yield findings.not_steady(device_time=busy, wall_time=wall)


def _about_traced_time(
    device: Estimate, pipelined: Estimate, kernels: Sequence[Kernel]
) -> Iterator[Finding]:
    """On one stream calls cannot overlap, so no call's work is longer than its pipelined time."""
    if len({(kernel.device, kernel.stream) for kernel in kernels}) != 1:
        return
    # The mean counts too: a block of calls averages over work that comes only now and then.
    least = min(device.low, device.mean) - _DEVICE_JITTER * launches_in(kernels)
    if least > _TRACED_WITHIN * pipelined.high:
        yield findings.slower_when_traced(
            device_time=device.median, pipelined_time=pipelined.median
        )


def _about_threads(left_threads: bool, gil_wait: float | None) -> Iterator[Finding]:
    if left_threads:
        yield findings.background_thread()
    if gil_wait:
        yield findings.busy_thread(gil_wait=gil_wait)


def _about_work(work: GpuWork, waiting_lines: WaitsByLine) -> Iterator[Finding]:
    if why := work.untraceable:
        yield findings.tracing_unavailable(
            reason=str(why), remedy=why.remedy, used_events=bool(work.busy)
        )
    if work.waits or work.blocked_by_gate:
        lines = [
            {"line": line, "inside": next(iter(inside), None), "waits": count}
            for (line, *inside), count in waiting_lines.most_common()
        ]
        yield findings.synchronizes(waits=work.waits or None, lines=lines)
    if work.unjoined:
        yield findings.side_stream(overrun=work.unjoined)


def _about_health(health: dict[str, Health], mostly_idle: bool) -> Iterator[Finding]:
    for device, state in health.items():
        clock, top = state.clock_mhz, state.top_clock_mhz
        # NVML lags: the power cap of a mostly idle GPU is left over from earlier work.
        reasons = [r for r in state.throttle_reasons if not (mostly_idle and r == POWER_CAP)]
        if reasons and clock and top and clock < _THROTTLED_BELOW * top:
            yield findings.throttled(
                device=device, clock_mhz=clock, top_clock_mhz=top, reasons=reasons
            )
        if state.other_processes:
            yield findings.shared_device(device=device, other_processes=state.other_processes)
