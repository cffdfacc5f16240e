"""A roofline for each kernel: that of its PyTorch operator, the call's, or its counters'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truelap.features.kernels.analysis import JudgedLaunch, judged_launches, with_limits
from truelap.features.kernels.operator_kernels import with_their_kernels
from truelap.features.kernels.rules import Attained, OperatorRates
from truelap.features.timing.demand import PERHAPS_TF32, Demand
from truelap.features.timing.result import Rate
from truelap.features.timing.verdict import L2, compute_rate, is_possible, memory_rate
from truelap.system.environment import Ceilings
from truelap.trace.counters import Counters
from truelap.trace.kernel_table import Kernel, demangle
from truelap.trace.limits import Limit
from truelap.trace.model import Activity, OperatorWork, Trace
from truelap.trace.occupancy import multiprocessors_of
from truelap.trace.tensor_cores import lacks_tensor_cores

_WHOLE_CALL = 0.9  # share of the kernels' time, from which on the call's rates are one kernel's
_MAIN_KERNEL = 1 / 3  # share of an operator's time; shorter kernels only prepare or finish its work
_PIPES = {"float32": Limit.FP32, "float64": Limit.FP64}


@dataclass(frozen=True)
class TypicalCall:
    """All that the kernels' limits follow from."""

    trace: Trace
    demand: Demand
    ceilings: Ceilings | None
    card: Mapping[str, Any]  # the GPU, as in a result's environment
    cold: bool  # whether L2 was flushed before the call
    counters: Mapping[Activity, Counters] = field(default_factory=dict)


def explained(kernels: Sequence[Kernel], call: TypicalCall) -> tuple[Kernel, ...]:
    return with_limits(kernels, judged(kernels, call), call.trace.busy(kernels[0].device))


def judged(kernels: Sequence[Kernel], call: TypicalCall) -> dict[Activity, JudgedLaunch]:
    gpu = multiprocessors_of(call.card)
    if not (gpu and kernels):
        return {}
    rates = {
        launch: _rates(
            None, Demand("", dict(own.flops or {}), (own.dram_bytes,)), launch.seconds, call
        )
        for launch, own in call.counters.items()
    }
    if kernels[0].time >= _WHOLE_CALL * sum(kernel.time for kernel in kernels):
        whole = _rates(None, call.demand, call.trace.busy(kernels[0].device), call)
        launches = (a for a in call.trace.activities if demangle(a.name) == kernels[0].full_name)
        rates |= dict.fromkeys(launches, whole)
    if counted := call.demand.counted_call:
        for operator, own in with_their_kernels(call.demand.operators, counted, call.trace):
            rates |= _of_operator(operator, own, call)
    return judged_launches(call.trace, rates, call.counters, gpu)


def _of_operator(
    operator: OperatorWork, launches: Sequence[Activity], call: TypicalCall
) -> dict[Activity, OperatorRates]:
    seconds = sum(launch.seconds for launch in launches)
    main = [launch for launch in launches if launch.seconds > _MAIN_KERNEL * seconds]
    is_plain = main and all(lacks_tensor_cores(demangle(launch.name)) for launch in main)
    flops = {"float32" if is_plain else operator.dtype: float(operator.flops)}
    demand = Demand("", flops, (operator.nbytes,), call.demand.footprint)
    rates = _rates(operator.name, demand, seconds, call)
    return dict.fromkeys(main, replace(rates, allows_tf32=operator.dtype == "tf32"))


def _rates(
    operator: str | None, demand: Demand, seconds: float, call: TypicalCall
) -> OperatorRates:
    if not (call.ceilings and seconds):
        return OperatorRates(operator)
    l2_bytes = call.card["l2_bytes"]
    compute = compute_rate(demand, seconds, call.ceilings)
    memory = memory_rate(demand, seconds, call.ceilings, l2_bytes, call.cold)
    pipe = _PIPES.get(compute.ceiling_name if compute else "", Limit.TENSOR_CORES)
    # Triton multiplies float32 as TF32 unasked, so a rate that both pipes can reach names neither.
    if len(demand.flops) > 1 or (pipe == Limit.FP32 and PERHAPS_TF32 in demand.flops):
        pipe = Limit.ARITHMETIC
    # An earlier kernel may have left data in L2, if that is small enough.
    level = Limit.DRAM if max(demand.traffic, default=0) > 2 * l2_bytes else Limit.MEMORY
    level = Limit.L2 if memory and memory.ceiling_name == L2 else level
    tf32_ceiling = call.ceilings.flops.get("tf32")
    return OperatorRates(operator, _attained(pipe, compute), _attained(level, memory), tf32_ceiling)


def _attained(limit: Limit, rate: Rate | None) -> Attained | None:
    if rate and rate.ceiling and is_possible(rate):
        return Attained(limit, rate.per_second, rate.ceiling, rate.ceiling_name)
    return None
