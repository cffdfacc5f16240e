"""What sets a call's pace: first the GPU or the host, and then which part of the GPU."""

from truelap.features.timing.result import launches_in
from truelap.features.timing.result_parts import Roofline
from truelap.features.timing.roofline import impossible
from truelap.measure.gpu_work import Work
from truelap.results.base import Estimate

GPU_SETS_THE_PACE = (
    "device-bound",
    "transfer-bound",
    "compute-bound",
    "memory-bound",
    "underfilled",
)
_BUSY = 0.75
_WORTH_OVERLAPPING = 0.2
# Frameworks spend 5 to 50 µs on the host for each launch. More than this is other work.
_MOST_FOR_A_LAUNCH = 100e-6
# A GPU pauses for up to this between two kernels, even if both are queued.
_BETWEEN_KERNELS = 2e-6
# Waiting for a GPU that is nearly idle still costs about as much as this many launches.
_LAUNCHES_IN_A_WAIT = 4
_NEAR_CEILING = 0.5
_FILLED = 0.5


def verdict(work: Work, device: float, host: Estimate, pipelined: float | None) -> str:
    """`device` is a mean, as a share is. `pipelined` is None if calls could not overlap."""
    pace = max(host.median, device) if pipelined is None else pipelined
    launches = launches_in(work.kernels)
    queue_is_full = host.mean < pace / 2
    if device + queue_is_full * launches * _BETWEEN_KERNELS >= _BUSY * pace:
        transfers = sum(k.time for k in work.kernels if k.kind == "transfer")
        in_all = sum(k.time for k in work.kernels)
        return "transfer-bound" if transfers > in_all / 2 else "device-bound"
    if not launches:  # events do not count them
        return "unknown"
    if work.waits and work.waiting >= _WORTH_OVERLAPPING and device >= _WORTH_OVERLAPPING * pace:
        return "sync-bound"
    if work.stalled > 0.5 or pace / (launches + work.waits) > _MOST_FOR_A_LAUNCH:
        return "host-bound"
    return "sync-bound" if work.waits * _LAUNCHES_IN_A_WAIT >= launches else "launch-bound"


def limit_on_device(roofline: Roofline) -> str:
    """What bounds a call that keeps the GPU busy. An impossible rate is evidence of nothing."""
    if any(impossible(roofline)):
        return "device-bound"
    rates = {"compute-bound": roofline.compute, "memory-bound": roofline.memory}
    share, nearest = max(((rate.share or 0) if rate else 0, name) for name, rate in rates.items())
    if share >= _NEAR_CEILING:
        return nearest
    underfilled = roofline.fill is not None and roofline.fill < _FILLED
    return "underfilled" if underfilled else "device-bound"
