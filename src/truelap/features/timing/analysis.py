"""From the passes of `bench` to its result."""

from truelap.core.stats.series import INTERVAL_BATCHES, batch_means
from truelap.features.timing import diagnosis
from truelap.features.timing.result import Timing
from truelap.features.timing.verdict import verdict
from truelap.measure.device_clock import Traced
from truelap.measure.gpu_work import NO_GPU_WORK, Work, summarise
from truelap.measure.passes import Measured
from truelap.results.base import estimate
from truelap.system import environment
from truelap.trace import building


def conclude(measured: Measured, name: str) -> Timing:
    job, samples, traced = measured.job, measured.samples, measured.device_pass
    wall, host = estimate(samples.wall), estimate(samples.host)
    pipelined = estimate(measured.pipelined) if measured.pipelined else None
    work = _work(measured, wall.median - host.median)
    busy, device_method = work.pick(job.device)
    device = estimate(busy) if busy else None
    if device:
        bound = verdict(work, device.mean, host, pipelined.median if pipelined else None)
    else:
        bound = "unknown" if job.backend.asynchronous else "cpu"
    pace = (pipelined or wall).median
    gpus = measured.environment["gpus"] if job.backend.asynchronous else {}
    in_use = [label for label in gpus if label in work.busy] or list(gpus)
    health = {label: state for label, state in measured.health.items() if label in in_use}
    too_high = (
        diagnosis.about_traced_time(device, pipelined, work.kernels) if device and pipelined else ()
    )
    return Timing(
        name=name,
        wall=wall,
        host=host,
        pipelined=pipelined or estimate(batch_means(samples.wall, INTERVAL_BATCHES)),
        device=device,
        first_call=measured.first_call,
        verdict=bound,
        hardware=environment.hardware(measured.environment, in_use),
        cache="cold" if job.cold else "warm",
        devices={label: estimate(times) for label, times in work.busy.items()},
        kernels=work.kernels,
        timeline=building.of_call(traced.calls) if isinstance(traced, Traced) else None,
        methods=_host_methods(measured) | {"device": device_method},
        warmup=tuple(measured.warmup.times),
        host_pace=samples.host_pace,
        findings=(
            *diagnosis.about_inputs(measured.changed_inputs),
            *diagnosis.about_samples(samples, busy, measured.warmup),
            *too_high,
            *diagnosis.about_threads(samples.left_threads, measured.gil_wait),
            *diagnosis.about_work(work, measured.waiting_lines),
            *diagnosis.about_health(health, mostly_idle=bool(device and device.mean < pace / 2)),
        ),
        environment=measured.environment,
    )


def _work(measured: Measured, after_return: float) -> Work:
    if measured.device_pass is not None:
        return summarise(measured.device_pass, after_return)
    return Work("device='cpu' was asked for" if measured.job.device == "cpu" else NO_GPU_WORK)


def _host_methods(measured: Measured) -> dict[str, str]:
    clock = "the host's clock"
    if measured.samples.batch > 1:
        clock += f", over batches of {measured.samples.batch} calls"
    if measured.still_attached:
        clock += f", with CUPTI still attached ({measured.still_attached})"
    if measured.pipelined:
        pipelined = f"{clock}, over blocks of calls with no wait between them"
    elif measured.job.asynchronous:
        pipelined = "means of wall time, as setup or a cache flush keeps calls from overlapping"
    else:
        pipelined = "means of wall time, as each call's work is done when it returns"
    waited = ", until all work is done" if measured.job.asynchronous else ""
    return {"wall": clock + waited, "host": clock, "pipelined": pipelined}
