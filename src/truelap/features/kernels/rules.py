"""What holds one launch back. A rule names a limit only where the figures leave little doubt."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from truelap.trace.library_kernels import converts_layout, is_a_librarys
from truelap.trace.limits import Limit
from truelap.trace.occupancy import SCHEDULERS, WARP, Multiprocessors, Residency
from truelap.trace.tensor_cores import lacks_tensor_cores

NEAR_CEILING = 0.5  # share of a ceiling; from here on, that resource takes most of the time
AT_CEILING = 0.8  # share of a ceiling; few kernels can be tuned to more
_WORTH_TENSOR_CORES = 0.25  # share of the float32 ceiling; below it, arithmetic is not the limit
SHORTEST = 4e-6  # seconds; starting and draining a kernel takes over a third of that
MOSTLY_IDLE = 0.6  # share of the multiprocessors, or of a warp's threads, that have work
_MUCH_LOCAL_MEMORY = 256  # bytes a thread; a call of sin or printf alone can take over a hundred
_MOST_REGISTERS = 255  # for a thread; a kernel that needs more spills them
_LOW_OCCUPANCY = 0.25  # below it, a kernel that is far from both ceilings cannot hide latency
_UNSURE = (Limit.MEMORY, Limit.ARITHMETIC)  # a higher ceiling may apply


class Attained(NamedTuple):
    """FLOPs or bytes a second, against the ceiling that `limit` names."""

    limit: Limit
    per_second: float
    ceiling: float
    ceiling_name: str

    @property
    def share(self) -> float:
        return self.per_second / self.ceiling


@dataclass(frozen=True)
class OperatorRates:
    """The roofline of the operator that a kernel does the work of."""

    operator: str | None = None
    compute: Attained | None = None
    memory: Attained | None = None
    tf32_ceiling: float | None = None  # FLOP/s; None if the GPU has no TF32
    allows_tf32: bool = False


@dataclass(frozen=True)
class LaunchFigures:
    name: str  # the kernel's full name
    seconds: float
    blocks: int
    threads: int  # in a block
    registers: int  # for a thread
    local_bytes: int  # for a thread
    resident: Residency
    rates: OperatorRates


Evidence = dict[str, float | str]
_Fault = tuple[Limit, Evidence]


@dataclass(frozen=True)
class Diagnosis:
    limit: Limit
    evidence: Evidence
    least_share: float | None  # of its time that the roofline leaves; None if that is not known
    is_done: bool = False  # whether it is at a ceiling, with useful work


def diagnose(launch: LaunchFigures, gpu: Multiprocessors) -> Diagnosis | None:
    """For a launch that has the GPU to itself. None if these figures do not show its limit."""
    if found := evident(launch):
        return found
    ceiling = tensor_cores_unused(launch) or _nearest_ceiling(launch.rates)
    if ceiling and _highest_share(launch.rates) >= AT_CEILING:
        return ceiling
    # A library has chosen its kernels' resources with care, and its user cannot change them.
    fault = small_grid(launch, gpu) or (None if is_a_librarys(launch.name) else _resources(launch))
    return Diagnosis(*fault, _highest_share(launch.rates) or None) if fault else ceiling


def evident(launch: LaunchFigures) -> Diagnosis | None:
    """A limit that no other figure can overrule."""
    if converts_layout(launch.name):
        return Diagnosis(Limit.LAYOUT, {}, 0.0)
    if launch.seconds < SHORTEST:
        return Diagnosis(Limit.TOO_SHORT, {"seconds": launch.seconds}, None)
    return None


def rate_evidence(rates: OperatorRates) -> Evidence:
    """The rate that is nearest to its ceiling, if there is any."""
    if not (nearest := _nearest(rates)):
        return {}
    unit = "B/s" if nearest is rates.memory else "FLOP/s"
    rate: Evidence = {"per_second": nearest.per_second, "unit": unit}
    return rate | {"share": nearest.share, "ceiling_name": nearest.ceiling_name}


def _nearest(rates: OperatorRates) -> Attained | None:
    return max(filter(None, (rates.compute, rates.memory)), key=lambda r: r.share, default=None)


def _highest_share(rates: OperatorRates) -> float:
    return nearest.share if (nearest := _nearest(rates)) else 0.0


def tensor_cores_unused(launch: LaunchFigures) -> Diagnosis | None:
    rates, nearest = launch.rates, _nearest(launch.rates)
    if not (nearest and nearest.limit == Limit.FP32 and nearest.share >= _WORTH_TENSOR_CORES):
        return None
    if not (rates.tf32_ceiling and lacks_tensor_cores(launch.name)):
        return None
    shares = nearest.per_second / rates.tf32_ceiling, rates.memory.share if rates.memory else 0
    evidence = rate_evidence(rates) | {"tf32": "allowed" if rates.allows_tf32 else "off"}
    return Diagnosis(Limit.NO_TENSOR_CORES, evidence, max(shares))


def _nearest_ceiling(rates: OperatorRates) -> Diagnosis | None:
    nearest, evidence = _nearest(rates), rate_evidence(rates)
    if not nearest or nearest.share < NEAR_CEILING:
        return None
    if nearest.limit in _UNSURE:
        return Diagnosis(nearest.limit, evidence, None)
    return Diagnosis(nearest.limit, evidence, nearest.share, nearest.share >= AT_CEILING)


def small_grid(launch: LaunchFigures, gpu: Multiprocessors) -> _Fault | None:
    """Blocks are dealt out evenly, so the multiprocessors with the most of them set the time."""
    each = launch.blocks / gpu.count
    if (busy := each / math.ceil(each)) > MOSTLY_IDLE:
        return None
    evidence: Evidence = {"blocks": launch.blocks, "multiprocessors": gpu.count, "share": busy}
    if each < 1:
        return Limit.FEW_BLOCKS, evidence
    # Two blocks that run side by side may take no longer than one.
    return (Limit.PARTIAL_WAVE, evidence) if launch.resident.blocks == 1 else None


def _resources(launch: LaunchFigures) -> _Fault | None:
    spills = launch.local_bytes and launch.registers >= _MOST_REGISTERS
    if spills or launch.local_bytes >= _MUCH_LOCAL_MEMORY:
        evidence: Evidence = {"local_bytes": launch.local_bytes, "registers": launch.registers}
        return Limit.LOCAL_MEMORY, evidence | {"cause": "spills" if spills else "arrays or spills"}
    rates = launch.rates
    has_both = bool(rates.compute and rates.memory)
    return few_threads(launch, is_slow=has_both and _highest_share(rates) < NEAR_CEILING / 2)


def partial_warps(launch: LaunchFigures) -> _Fault | None:
    used = launch.threads / (WARP * math.ceil(launch.threads / WARP))
    evidence: Evidence = {"threads": launch.threads, "share": used}
    return (Limit.PARTIAL_WARPS, evidence) if used <= MOSTLY_IDLE else None


def few_threads(launch: LaunchFigures, is_slow: bool) -> _Fault | None:
    """Few warps are a fault only if the launch `is_slow`: the best matmuls run at 15%."""
    if fault := partial_warps(launch):
        return fault
    resident = launch.resident
    if resident.warps < SCHEDULERS or (is_slow and resident.occupancy < _LOW_OCCUPANCY):
        return Limit.LOW_OCCUPANCY, {"warps": resident.warps, "cap": resident.cap}
    return None
