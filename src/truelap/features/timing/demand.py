"""How many FLOPs and bytes a call needs: counted, given by the user, or measured."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from truelap.backends import pytorch
from truelap.backends.arrays import REAL_DTYPES, dtype_of
from truelap.backends.backend import Backend
from truelap.backends.pytorch.operators import Counts, count
from truelap.core.errors import Unavailable, first_line
from truelap.core.log import log, tolerating
from truelap.core.units import percent
from truelap.features.timing.result import Timing
from truelap.introspect.objects import arrays_in, bytes_of
from truelap.measure.workload import Workload
from truelap.trace.counters import Counters
from truelap.trace.kernel_table import are_uneven, launches_in
from truelap.trace.library_kernels import is_a_librarys
from truelap.trace.model import Activity, OperatorWork, Trace

UNKNOWN_DTYPE, PERHAPS_TF32 = "unknown dtype", "float32 or tf32"
_WITHOUT_TENSOR_CORES = re.compile("sgemm|ffma|simt")
_FUSED_KERNELS = ("triton_poi", "triton_red", "triton_per", "triton_tem", "triton_for")
_MOSTLY_COUNTED = 0.1  # share of device time that may be left out of a roofline
_KERNELS_NAMED = 3  # in a note, so that it stays short
_FASTEST_FIRST = ("bfloat16", "float16", "float32", "complex64", "float64", "complex128")


@dataclass(frozen=True)
class Demand:
    covers: str  # where the figures come from, or why there are none
    flops: dict[str, float] = field(default_factory=dict)  # by dtype
    traffic: tuple[float, ...] = ()  # bytes for each operator or launch
    footprint: int | None = None  # bytes of all the memory that the call touches, if known
    operators: tuple[OperatorWork, ...] = ()
    counted_call: Trace | None = None  # the call that ran those operators, if it was traced
    measured_flops: bool = False  # by hardware counters
    measured_bytes: bool = False


def find_demand(
    workload: Workload, timing: Timing, flops: float | None, nbytes: float | None
) -> Demand:
    """Use the user's `flops` and `nbytes`. PyTorch's operators supply the rest, and the dtypes."""
    args = workload.prepare()
    traces: list[Trace] | None = [] if timing.kernels and flops is None and nbytes is None else None
    counts, result, failure = _count(workload, args, timing, traces)
    workload.finish(result, 0.0)
    operators = tuple(counts.operators) if traces else ()
    share, unseen = _unseen_kernels(counts, timing)
    if share > _MOSTLY_COUNTED:  # rates from the rest would say nothing about the call
        counts, failure = Counts(), f"PyTorch's operators are only part of the work: {unseen}"

    demand, notes = Demand("", dict(counts.flops), footprint=counts.footprint or None), []
    arrays = arrays_in([workload.fn, *args, result])
    if flops is not None:
        total = sum(demand.flops.values())
        shares = {dtype: n / total for dtype, n in demand.flops.items()}
        shares = shares or {_fastest_dtype(set(map(dtype_of, arrays)), timing): 1.0}
        demand = replace(demand, flops={dtype: flops * share for dtype, share in shares.items()})
        notes.append("FLOPs as given")
    elif demand.flops:
        notes.append("FLOPs of PyTorch's matmuls, convolutions and attention")
    if flops is None and counts.uncounted:
        notes.append(f"FLOPs leave out {', '.join(sorted(counts.uncounted)[:4])}")
    if nbytes is not None:
        launches = max(1, round(launches_in(timing.kernels)))
        footprint = max(bytes_of(arrays), counts.footprint) or None
        demand = replace(demand, traffic=(nbytes / launches,) * launches, footprint=footprint)
        notes.append("bytes as given")
    elif counts.traffic and _may_be_fused(timing):
        demand = replace(demand, traffic=(counts.unavoidable,))
        notes.append("bytes of the compiled code's inputs and results only")
    elif counts.traffic:
        demand = replace(demand, traffic=tuple(counts.traffic))
        notes.append("bytes of each PyTorch operator's inputs and outputs")
    if notes and unseen and None in (flops, nbytes):
        notes.append(f"only part of the work could be counted: {unseen}")
    demand = replace(demand, operators=operators, counted_call=traces[0] if traces else None)
    return replace(demand, covers="; ".join(notes) or f"{failure}; give flops or nbytes")


def with_measured(demand: Demand, call: Trace, counters: Mapping[Activity, Counters]) -> Demand:
    """Fill in what was neither given nor counted, if hardware counters cover nearly all work."""
    covered = sum(launch.seconds for launch in counters)
    if covered <= (1 - _MOSTLY_COUNTED) * sum(launch.seconds for launch in call.activities):
        return demand
    notes, flops = [demand.covers] if demand.flops or demand.traffic else [], Counter[str]()
    for own in counters.values():
        flops.update(own.flops)
    if flops and not demand.flops and all(own.flops is not None for own in counters.values()):
        demand = replace(demand, flops=dict(flops), measured_flops=True)
        notes.append("FLOPs of each kernel's busiest pipe by hardware counters")
    traffic = tuple(own.dram_bytes for own in counters.values())
    if any(traffic) and not demand.traffic:
        demand = replace(demand, traffic=traffic, measured_bytes=True)
        notes.append("bytes to and from DRAM by hardware counters")
    return replace(demand, covers="; ".join(notes) or "hardware counters show no FLOPs or bytes")


def _count(
    workload: Workload, args: tuple[Any, ...], timing: Timing, traces: list[Trace] | None
) -> tuple[Counts, object, str]:
    """Count one call's operators. Also returns its result, and the reason if counts are empty.

    If `traces` is a list, the call's trace is added to it.
    """
    if are_uneven(timing.kernels):
        return Counts(), workload.fn(*args), "the calls do not all launch the same work"
    if not pytorch.loaded():
        return Counts(), workload.fn(*args), "only PyTorch's operators can be counted"
    try:
        with tracing_if_possible(workload.backend, traces):
            counts, result = count(partial(workload.fn, *args), workload.backend.asynchronous)
    except Exception as error:  # the user's code works; only counting it fails
        log("counting PyTorch's operators failed", error)
        return Counts(), None, f"counting PyTorch's operators failed ({first_line(error)})"
    launches = launches_in(timing.kernels)
    if not (counts.flops or counts.uncounted) and len(counts.traffic) < launches / 10:
        counts = Counts()  # stray operators, such as the two that seed a CUDA graph's replay
    return counts, result, "the work does not come from PyTorch's operators"


@contextmanager
def tracing_if_possible(backend: Backend, traces: list[Trace] | None) -> Iterator[None]:
    """A trace that cannot be started or read is only missing; the block's own errors pass."""
    with ExitStack() as recording:
        if traces is not None:
            with tolerating("tracing the counted call", Unavailable):
                recording.enter_context(backend.record_launches(traces))
        yield
        with tolerating("reading the counted call's trace", Unavailable):
            recording.close()


def _unseen_kernels(counts: Counts, timing: Timing) -> tuple[float, str]:
    """The share of device time in kernels that no counted operator launched, and that in words."""
    kernels = [kernel for kernel in timing.kernels if kernel.kind == "kernel"]
    others = [kernel for kernel in kernels if not is_a_librarys(kernel.full_name)]
    if not (others and counts.traffic) or counts.launches_anything:
        return 0.0, ""
    share = sum(kernel.time for kernel in others) / (sum(k.time for k in timing.kernels) or 1)
    names = ", ".join(dict.fromkeys(kernel.name for kernel in others[:_KERNELS_NAMED]))
    return share, f"{percent(share)} of the device time is in other kernels ({names})"


def _may_be_fused(timing: Timing) -> bool:
    if timing.kernels:
        return any(kernel.name.startswith(_FUSED_KERNELS) for kernel in timing.kernels)
    return pytorch.compiled_graphs() > 0


def _fastest_dtype(names: set[str], timing: Timing) -> str:
    """The fastest dtype among `names`, since too low a ceiling would make code compute-bound."""
    if narrow := next((name for name in sorted(names) if name.startswith("float8")), None):
        return narrow
    dtype = next((name for name in _FASTEST_FIRST if name in names), UNKNOWN_DTYPE)
    if dtype != "float32":
        return REAL_DTYPES.get(dtype, dtype)
    # Triton and JAX multiply float32 as TF32 unasked. Libraries' kernels say so in their names.
    kernels = " ".join(kernel.full_name for kernel in timing.kernels)
    if "tf32" in kernels:
        return "tf32"
    return dtype if _WITHOUT_TENSOR_CORES.search(kernels) else PERHAPS_TF32
