"""What limits a call: the GPU or the host, and then how near the GPU comes to its ceilings."""

from collections.abc import Iterator

from truelap.core.estimate import Estimate
from truelap.features.kernels.rules import NEAR_CEILING
from truelap.features.timing.demand import PERHAPS_TF32, UNKNOWN_DTYPE, Demand
from truelap.features.timing.result import UNDERFILLED_BELOW, Rate, Roofline
from truelap.measure.gpu_work import GpuWork
from truelap.results.verdicts import Bound
from truelap.system.environment import FLOAT16_SUMS, Ceilings
from truelap.trace.kernel_table import launches_in

_BUSY = 0.75  # share of pipelined time; a GPU this busy would gain little from a faster host
_WORTH_OVERLAP = 0.2  # share of the time; overlapping a smaller wait would gain little
_MOST_FOR_A_LAUNCH = 100e-6  # host seconds; frameworks need 5 to 50 µs, so more is other work
_BETWEEN_KERNELS = 2e-6  # seconds that a GPU may pause between two kernels that are both queued
_LAUNCHES_IN_A_WAIT = 4  # waiting for a nearly idle GPU costs about as much as this many launches
_IMPOSSIBLE_ABOVE = 1.1  # times a ceiling; it is only measured, so the best kernels can beat it
_IMPOSSIBLE_IN_L2 = 1.25  # its rate varies with the data's size: 8 MB were read at 1.11 times it
L2, MAIN_MEMORY = "L2 cache", "GPU memory"


def verdict(work: GpuWork, device: float, host: Estimate, pipelined: float | None) -> Bound:
    """`device` is a mean, to match pipelined time, which is None if calls could not overlap."""
    per_call = max(host.median, device) if pipelined is None else pipelined
    launches = launches_in(work.kernels)
    # If the host is well ahead, the GPU's queue is full, and gaps between kernels count as busy.
    gaps = launches * _BETWEEN_KERNELS if host.mean < per_call / 2 else 0.0
    if device + gaps >= _BUSY * per_call:
        transfers = sum(k.time for k in work.kernels if k.kind == "transfer")
        in_all = sum(k.time for k in work.kernels)
        return Bound.TRANSFER if transfers > in_all / 2 else Bound.DEVICE
    if not launches:  # CUDA events cannot count launches
        return Bound.UNKNOWN
    if work.waits and work.waiting >= _WORTH_OVERLAP and device >= _WORTH_OVERLAP * per_call:
        return Bound.SYNC
    if work.stalled > 0.5 or per_call / (launches + work.waits) > _MOST_FOR_A_LAUNCH:
        return Bound.HOST
    return Bound.SYNC if work.waits * _LAUNCHES_IN_A_WAIT >= launches else Bound.LAUNCH


def limit_on_device(roofline: Roofline) -> Bound:
    """What bounds a call that keeps the GPU busy. An impossible rate is evidence of nothing."""
    if any(impossible(roofline)):
        return Bound.DEVICE
    rates = {Bound.COMPUTE: roofline.compute, Bound.MEMORY: roofline.memory}
    share, nearest = max(((rate.share or 0) if rate else 0, name) for name, rate in rates.items())
    if share >= NEAR_CEILING:
        return nearest
    underfilled = roofline.fill is not None and roofline.fill < UNDERFILLED_BELOW
    return Bound.UNDERFILLED if underfilled else Bound.DEVICE


def compute_rate(demand: Demand, seconds: float, ceilings: Ceilings | str) -> Rate | None:
    """FLOPs a second, with their ceiling. Without ceilings, `ceilings` is the reason as text."""
    if not (total := sum(demand.flops.values())):
        return None
    rate = total / seconds
    if isinstance(ceilings, str):
        return Rate(total, rate, None, ceilings)
    peaks = ceilings.flops | {UNKNOWN_DTYPE: max(ceilings.flops.values())}
    flops = demand.flops
    if PERHAPS_TF32 in flops:  # only tensor cores beat the float32 ceiling
        too_fast = rate > _IMPOSSIBLE_ABOVE * peaks["float32"] and "tf32" in peaks
        flops = {"tf32" if too_fast else "float32": total}
    if missing := [dtype for dtype in flops if dtype not in peaks]:
        return Rate(total, rate, None, f"there is none for {missing[0]}")
    least_times = {dtype: count / peaks[dtype] for dtype, count in flops.items()}
    too_fast = sum(least_times.values()) > _IMPOSSIBLE_ABOVE * seconds
    if too_fast and FLOAT16_SUMS in peaks and "float16" in flops:
        del least_times["float16"]
        least_times[FLOAT16_SUMS] = flops["float16"] / peaks[FLOAT16_SUMS]
    main = max(least_times, key=least_times.__getitem__)
    name = "fastest dtype" if main == UNKNOWN_DTYPE else main
    name = name if len(flops) == 1 else f"mostly {name}"
    return Rate(total, rate, total / sum(least_times.values()), name)


def memory_rate(
    demand: Demand, seconds: float, ceilings: Ceilings | str, l2_bytes: int, cold: bool
) -> Rate | None:
    if not (total := sum(demand.traffic)):
        return None
    rate = total / seconds
    if isinstance(ceilings, str):
        return Rate(total, rate, None, ceilings)
    fits = demand.footprint is not None and demand.footprint <= l2_bytes
    if fits and (not cold or rate > ceilings.memory):
        return Rate(total, rate, ceilings.l2, L2)
    # Each operator may find up to an L2's worth of its data there, or leave its results there.
    cached = sum(min(size, l2_bytes) for size in demand.traffic)
    if rate > ceilings.memory and cached > total / 20:
        least_time = max(total / ceilings.l2, (total - cached) / ceilings.memory)
        return Rate(total, rate, total / least_time, f"{MAIN_MEMORY} and {L2}")
    return Rate(total, rate, ceilings.memory, MAIN_MEMORY)


def impossible(roofline: Roofline) -> Iterator[tuple[Rate, str]]:
    """The rates that the GPU cannot have reached, with their units."""
    for rate, unit in ((roofline.compute, "FLOP/s"), (roofline.memory, "B/s")):
        if rate and not is_possible(rate):
            yield rate, unit


def is_possible(rate: Rate) -> bool:
    most = _IMPOSSIBLE_IN_L2 if rate.ceiling_name == L2 else _IMPOSSIBLE_ABOVE
    return (rate.share or 0) <= most
