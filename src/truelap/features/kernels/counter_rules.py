"""What holds one launch back, if its hardware counters were read.

The busiest unit is the limit, unless much of its work is waste, which a fault explains.
"""

from collections.abc import Iterator
from typing import NamedTuple

from truelap.features.kernels import rules
from truelap.features.kernels.rules import (
    AT_CEILING,
    NEAR_CEILING,
    Diagnosis,
    Evidence,
    LaunchFigures,
)
from truelap.trace.counters import SECTOR, Counters
from truelap.trace.library_kernels import is_a_librarys
from truelap.trace.limits import PLAIN_PIPES, Limit
from truelap.trace.occupancy import WARP, Multiprocessors

# These units feed the pipes or pass on DRAM's data, so they are the limit only if they lead by a
# margin. L1 also includes shared memory's work.
_WEIGHTS = {Limit.ISSUE: 0.85, Limit.L2: 0.85, Limit.SHARED_MEMORY: 0.85, Limit.L1: 0.72}
_ABOUT_AS_BUSY = 0.9  # of the busiest unit's share
# Larger tiles or simpler code can take work off the other units.
_CAN_BE_DONE = Limit.DRAM, Limit.FP32, Limit.FP64, Limit.TENSOR_CORES
_CACHES = Limit.L1, Limit.L2
_WASTEFUL = 0.7  # share of a unit's work that is useful, at most; a stride of two leaves 0.67
_CONFLICTED = 0.6  # likewise for shared memory, where a healthy matmul has conflicts too
_MANY_FROM_HOST = 1.5e8  # sectors a second, which is a third of what PCIe 3 moves
_OF_A_REPLAY = 1e5  # sectors of the host's memory; on an H200 any replay moves up to 40,000
_COALESCED = 4  # sectors for a warp's 32 adjacent values of 4 bytes; a broadcast has fewer
_MANY_SECTORS = 5e7  # a second, for a multiprocessor; it needs at most a cycle for each
_WAVEFRONT = 4  # sectors that shared memory can serve in a cycle
_MANY_ATOMICS = 2e8  # sectors a second; an H200 does about four times as many on one address
_CAN_FILL_DRAM = 0.25  # bytes in L1 for each in DRAM, which reads up to 128 bytes for a sector
# Conversions for each float64 instruction: a float32 value is widened, used once and narrowed.
_FEWEST_CONVERSIONS, _MOST_CONVERSIONS = 0.5, 4
_SOME_FLOAT64 = 0.05  # share of the pipe's peak, which it has if such conversions set the pace
# These follow from the caller's tensors.
_FOR_A_LIBRARYS_USER = Limit.UNCOALESCED, Limit.ATOMICS, Limit.HOST_MEMORY


class _Waste(NamedTuple):
    limit: Limit
    evidence: Evidence
    useful: dict[Limit, float]  # for each unit that it burdens, the share of its work that is left
    stalls: bool = False  # whether it can hold a kernel back while no unit is busy


def diagnose(launch: LaunchFigures, counters: Counters, gpu: Multiprocessors) -> Diagnosis:
    if evident := rules.evident(launch):
        return evident
    shares = counters.utilization
    ranked = {unit: share * _WEIGHTS.get(unit, 1) for unit, share in shares.items()}
    unit = max(ranked, key=lambda each: (shares[each] >= NEAR_CEILING, ranked[each]))
    wastes = [*_in_memory(counters, gpu), *_in_arithmetic(launch, counters)]
    is_own = not is_a_librarys(launch.name)
    mendable = [each for each in wastes if is_own or each.limit in _FOR_A_LIBRARYS_USER]
    is_near, least = shares[unit] >= NEAR_CEILING, max(shares.values())

    def because_of(waste: _Waste) -> Diagnosis:
        left = max(share * waste.useful.get(each, 1) for each, share in shares.items())
        return Diagnosis(waste.limit, waste.evidence, left or None)

    if is_near and (waste := next((each for each in mendable if unit in each.useful), None)):
        return because_of(waste)
    if shares[unit] < AT_CEILING:
        fault = rules.small_grid(launch, gpu)
        if fault := fault or (rules.few_threads(launch, is_slow=not is_near) if is_own else None):
            return Diagnosis(*fault, least or None)
        if counters.evenness <= rules.MOSTLY_IDLE:
            return Diagnosis(Limit.UNEVEN_BLOCKS, {"share": counters.evenness}, counters.evenness)
        leading = {each for each in shares if shares[each] >= _ABOUT_AS_BUSY * shares[unit]}
        for waste in mendable:
            if leading & waste.useful.keys() if is_near else waste.stalls:
                return because_of(waste)
    if unused := rules.tensor_cores_unused(launch):
        return unused
    if not is_near:
        evidence: Evidence = {"of_peak": least, "occupancy": counters.occupancy}
        return Diagnosis(Limit.LATENCY, evidence, least or None)
    if unit == Limit.DRAM and launch.rates.memory and launch.rates.memory.limit != Limit.DRAM:
        # CUPTI empties L2 before a replay, but the timed launch may have found its data there.
        return Diagnosis(Limit.MEMORY, {"of_peak": shares[unit]}, None)
    if unit == Limit.DRAM and (reread := _rereading(launch, counters)):
        return reread
    is_useful = unit in _CAN_BE_DONE and not any(unit in each.useful for each in wastes)
    is_done = is_useful and shares[unit] >= AT_CEILING
    return Diagnosis(unit, {"of_peak": shares[unit]}, least if is_useful else None, is_done)


def _rereading(launch: LaunchFigures, counters: Counters) -> Diagnosis | None:
    """Only bytes that are given, or that follow from an operator's shapes, can show it."""
    needed = launch.rates.memory.per_second * launch.seconds if launch.rates.memory else 0
    if not 0 < needed <= _WASTEFUL * counters.dram_bytes:
        return None
    share, factor = counters.utilization[Limit.DRAM], counters.dram_bytes / needed
    return Diagnosis(Limit.DRAM, {"of_peak": share, "times_needed": factor}, share / factor)


def _in_memory(counters: Counters, gpu: Multiprocessors) -> Iterator[_Waste]:
    shares, sectors, local = counters.utilization, counters.global_sectors, counters.local_sectors
    many = _MANY_SECTORS * gpu.count * counters.seconds  # fewer cannot explain the time
    if counters.host_sectors > _OF_A_REPLAY + _MANY_FROM_HOST * counters.seconds:
        yield _Waste(Limit.HOST_MEMORY, {}, dict.fromkeys(_CACHES, 0.0), stalls=True)
    if local > many:
        useful = 1 - local / (sectors + local + _WAVEFRONT * counters.shared_wavefronts)
        if useful <= _WASTEFUL:
            burdened = _with_dram(useful, local, counters)
            yield _Waste(Limit.LOCAL_MEMORY, {"local_share": 1 - useful}, burdened, stalls=True)
    if (atomics := counters.atomic_sectors) > counters.l2_sectors / 2:
        evidence: Evidence = {"share": min(1.0, atomics / (counters.l2_sectors or atomics))}
        stalls = atomics >= _MANY_ATOMICS * counters.seconds
        yield _Waste(Limit.ATOMICS, evidence, dict.fromkeys(_CACHES, 0.0), stalls)
    if conflicts := counters.bank_conflicts:
        useful = max(0.0, 1 - conflicts / (counters.shared_wavefronts or conflicts))
        if useful <= _CONFLICTED and shares[Limit.SHARED_MEMORY] > shares[Limit.L1] / 2:
            burdened = dict.fromkeys((Limit.SHARED_MEMORY, Limit.L1), useful)
            yield _Waste(Limit.BANK_CONFLICTS, {"share": 1 - useful}, burdened)
    if sectors > _COALESCED * counters.global_requests > 0:
        useful = counters.requested_bytes / (SECTOR * sectors)
        if 0 < useful <= _WASTEFUL and (1 - useful) * sectors > many:
            evidence = {"sectors": sectors / counters.global_requests, "share": useful}
            burdened = _with_dram(useful, sectors, counters)
            yield _Waste(Limit.UNCOALESCED, evidence, burdened, stalls=True)


def _with_dram(useful: float, sectors: float, counters: Counters) -> dict[Limit, float]:
    """Wasted sectors burden the caches, but DRAM only if it moves more than the threads ask for."""
    burdened, moved = dict.fromkeys(_CACHES, useful), counters.dram_bytes
    if counters.requested_bytes < _WASTEFUL * moved and SECTOR * sectors >= _CAN_FILL_DRAM * moved:
        burdened[Limit.DRAM] = counters.requested_bytes / moved
    return burdened


def _in_arithmetic(launch: LaunchFigures, counters: Counters) -> Iterator[_Waste]:
    if (active := counters.active_lanes / WARP) <= rules.MOSTLY_IDLE:
        fault = rules.partial_warps(launch) or (Limit.DIVERGENCE, {"lanes": counters.active_lanes})
        yield _Waste(*fault, dict.fromkeys(PLAIN_PIPES, active))
    doubles = counters.float64_instructions
    if doubles and counters.utilization[Limit.FP64] >= _SOME_FLOAT64:
        conversions = counters.conversions / doubles
        if _FEWEST_CONVERSIONS <= conversions <= _MOST_CONVERSIONS:
            burdened = dict.fromkeys((Limit.FP64, Limit.SPECIAL_FUNCTIONS), 0.0)
            yield _Waste(Limit.ACCIDENTAL_FLOAT64, {"conversions": conversions}, burdened)
