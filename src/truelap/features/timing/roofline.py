"""Achieved FLOP/s and bytes/s, against the ceilings that apply to them."""

from collections.abc import Iterator

from truelap.features.timing.demand import PERHAPS_TF32, UNKNOWN_DTYPE, Demand
from truelap.features.timing.result_parts import Rate, Roofline
from truelap.results.ceilings import Ceilings

L2, MAIN_MEMORY = "L2 cache", "GPU memory"
# Ceilings are measurements too, and the best kernels come a little closer to the hardware's limit.
_BEYOND_DOUBT = 1.1


def compute_rate(demand: Demand, seconds: float, ceilings: Ceilings | str) -> Rate | None:
    """`ceilings` is text if there are none, and says why."""
    if not (total := sum(demand.flops.values())):
        return None
    rate = total / seconds
    if isinstance(ceilings, str):
        return Rate(total, rate, None, ceilings)
    peaks = ceilings.flops | {UNKNOWN_DTYPE: max(ceilings.flops.values())}
    flops = demand.flops
    if PERHAPS_TF32 in flops:  # only tensor cores beat the float32 ceiling
        too_fast = rate > _BEYOND_DOUBT * peaks["float32"] and "tf32" in peaks
        flops = {"tf32" if too_fast else "float32": total}
    if missing := [dtype for dtype in flops if dtype not in peaks]:
        return Rate(total, rate, None, f"there is none for {missing[0]}")
    least_times = {dtype: count / peaks[dtype] for dtype, count in flops.items()}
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
        if rate and (rate.share or 0) > _BEYOND_DOUBT:
            yield rate, unit
