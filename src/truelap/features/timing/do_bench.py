"""`do_bench`: a stand-in for `triton.testing.do_bench`."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any

from truelap.core.checks import require_amount, require_plain_callable
from truelap.core.stats.series import drift, quantile, samples_needed
from truelap.measure.device_clock import sample_device
from truelap.measure.gpu_work import GpuWork, summarise
from truelap.measure.host_clock import Samples, sample
from truelap.measure.warmup import warm_up, warmed
from truelap.measure.workload import Workload, first_call, on_idle_devices, random_state_kept

_SUMMARIES: dict[str, Callable[[list[float]], float | list[float]]] = {
    "min": min,
    "max": max,
    "mean": fmean,
    "median": median,
    "all": list,
}
_SHARE_OF_REP = 0.02  # to sample for at first: device times vary so little that this is enough
_SHARE_FOR_NOISE = 0.065  # of `rep`; noisy times get more samples until this much has passed
_PRECISION = 0.002  # relative error of the median to aim for, as autotuning ranks close times
_FEWEST_CALLS = 12  # the fewest in which `drift` can see a trend
_MOST_CALLS = 1000  # in one go, so that a large `rep` does not make a huge trace
_STILL_FALLING = 0.05  # relative fall over a pass that shows the GPU to be still warming up


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The time in milliseconds that the GPU is busy with `fn()`, from a cold L2 cache.

    Args:
        warmup: The most to spend on warming up, in milliseconds.
        rep: The most to spend on sampling, in milliseconds.
        grad_to_none: Tensors whose `.grad` is set to None before every call.
        quantiles: Return these quantiles: a list, or a number if there is just one.
        return_mode: Otherwise return this: "min", "max", "mean", "median" or "all".
    """
    require_plain_callable(fn, "fn")
    require_amount("warmup", warmup, "milliseconds")
    require_amount("rep", rep, "milliseconds")
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    if quantiles is not None and not all(0 <= q <= 1 for q in quantiles):
        raise ValueError(f"quantiles must lie between 0 and 1, not {quantiles!r}")

    tensors = [] if grad_to_none is None else list(grad_to_none)

    def reset_gradients() -> None:
        for tensor in tensors:
            tensor.grad = None

    workload = Workload(fn, setup=None if grad_to_none is None else reset_gradients)
    with random_state_kept():
        times = [1e3 * seconds for seconds in _measure(workload, warmup / 1e3, rep / 1e3)]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = [quantile(times, q) for q in quantiles]
    return values[0] if len(values) == 1 else values


def _measure(workload: Workload, warmup: float, rep: float) -> list[float]:
    workload, first = first_call(on_idle_devices(workload))
    answer_by = workload.backend.now() + _SHARE_FOR_NOISE * rep
    workload = on_idle_devices(workload)
    workload = replace(workload, cold=workload.backend.flushes_l2)
    try:
        # Wall time goes on falling a little as the host warms up, which device time ignores.
        warm_roughly = partial(warm_up, first_call=first, least=0.0, most=warmup, tolerance=0.5)
        workload, warm = warmed(workload, warm_roughly)
        pilot = warm.pilot
        count = min(max(math.ceil(_SHARE_OF_REP * rep / pilot.cost), _FEWEST_CALLS), _MOST_CALLS)
        if not workload.backend.asynchronous:
            return sample(workload, count, rep).wall
        busy, work = _device_times(workload, pilot, count, rep, answer_by)
        if work.idle:
            as_cpu_code = replace(workload, backend=workload.backend.host(), cold=False)
            return sample(as_cpu_code, count, rep).wall
        if busy is None:
            message = f"do_bench returns wall time: {work.method}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return busy or sample(workload, count, rep).wall
    finally:
        workload.backend.close()


def _device_times(
    workload: Workload, pilot: Samples, count: int, rep: float, answer_by: float
) -> tuple[list[float] | None, GpuWork]:
    """Sample device time, and leave CUPTI attached: attaching takes longer than all the rest."""
    now, host = workload.backend.now, median(pilot.host)

    def take(count: int, until: float) -> tuple[list[float] | None, GpuWork]:
        measured = sample_device(workload, count, until - now(), host, detail="work")
        work = summarise(measured, median(pilot.wall) - host)
        return work.pick(None)[0], work

    deadline = now() + rep
    busy, work = take(count, deadline)
    # Start afresh, for twice as long, while times still fall, as they do when a clock rises.
    while busy and drift(busy) < -_STILL_FALLING and now() + 2 * count * pilot.cost < deadline:
        count *= 2
        busy, work = take(count, deadline)
    if busy and (more := samples_needed(busy, _PRECISION) - len(busy)) > 0 and now() < answer_by:
        busy += take(min(more, _MOST_CALLS), answer_by)[0] or []
    return busy, work
