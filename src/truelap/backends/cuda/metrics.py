"""NVIDIA's names for the hardware counters that truelap reads. Nsight Compute has the same."""

import math
from collections.abc import Iterable, Mapping

from truelap.trace.counters import Counters
from truelap.trace.limits import Limit

_UNITS = {
    Limit.DRAM: "dram__throughput",
    Limit.L2: "lts__throughput",
    Limit.L1: "l1tex__throughput",
    Limit.SHARED_MEMORY: "l1tex__data_pipe_lsu_wavefronts_mem_shared",
    Limit.TENSOR_CORES: "sm__pipe_tensor_cycles_active",
    Limit.FP32: "sm__pipe_fma_cycles_active",
    Limit.FP64: "sm__pipe_fp64_cycles_active",
    Limit.INTEGER: "sm__pipe_alu_cycles_active",
    Limit.SPECIAL_FUNCTIONS: "sm__inst_executed_pipe_xu",
    Limit.ISSUE: "sm__issue_active",
}
PERCENT_OF_PEAK = {unit: f"{_UNITS[unit]}.avg.pct_of_peak_sustained_elapsed" for unit in _UNITS}
_NANOSECONDS, _BLOCKS = "gpu__time_duration.sum", "sm__ctas_launched.sum"
_OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
_ACTIVE_LANES = "smsp__thread_inst_executed_per_inst_executed.ratio"
_MEAN_CYCLES, _MOST_CYCLES = "sm__cycles_active.avg", "sm__cycles_active.max"


def _loads_and_stores(stem: str) -> list[str]:
    return [f"{stem}_op_ld.sum", f"{stem}_op_st.sum"]


def _instructions(*opcodes: str) -> list[str]:
    return [f"smsp__sass_thread_inst_executed_op_{opcode}_pred_on.sum" for opcode in opcodes]


def _on_tensor_cores(*types: str) -> list[str]:
    return [f"sm__ops_path_tensor_src_{each}.sum" for each in types]


_SUMS = {
    "dram_bytes": ["dram__bytes.sum"],
    "requested_bytes": ["smsp__sass_data_bytes_mem_global.sum"],
    "global_requests": _loads_and_stores("l1tex__t_requests_pipe_lsu_mem_global"),
    "global_sectors": _loads_and_stores("l1tex__t_sectors_pipe_lsu_mem_global"),
    "local_sectors": _loads_and_stores("l1tex__t_sectors_pipe_lsu_mem_local"),
    "l2_sectors": ["lts__t_sectors.sum"],
    "atomic_sectors": ["lts__t_sectors_op_red.sum", "lts__t_sectors_op_atom.sum"],
    "shared_wavefronts": ["l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"],
    "bank_conflicts": ["l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"],
    "conversions": _instructions("conversion"),
    "float64_instructions": _instructions("dadd", "dmul", "dfma"),
}
# Blackwell has the second, for a cache of its own.
_HOST_SECTORS = ["lts__t_sectors_aperture_sysmem.sum", "syslts__t_sectors_aperture_sysmem.sum"]
# A fused multiply-add is listed twice, as it is two FLOPs.
_FLOAT32_FLOPS = _instructions("fadd", "fmul", "ffma", "ffma")
_FLOAT64_FLOPS = _instructions("dadd", "dmul", "dfma", "dfma")
# Each chip has only some of these, and none has two that count the same operation.
_TENSOR_FLOPS = {
    "float64": _on_tensor_cores("fp64"),
    "tf32": _on_tensor_cores("tf32_dst_fp32"),
    "bfloat16": _on_tensor_cores("bf16_dst_fp32"),
    "float16": _on_tensor_cores(
        "fp16", "fp16_dst_fp16", "fp16_dst_fp32", "fp16_bf16_tf32_dst_fp32"
    ),
    "float8": _on_tensor_cores(
        "fp8", "fp8_dst_fp16", "fp8_dst_fp32", "fp4_fp6_fp8_dst_fp16", "fp4_fp6_fp8_dst_fp32"
    ),
    "int8": _on_tensor_cores("int8"),
}
# Pipes work side by side, so only the busiest one's FLOPs can be set against a ceiling.
_FLOPS = {
    Limit.FP32: {"float32": _FLOAT32_FLOPS},
    Limit.FP64: {"float64": _FLOAT64_FLOPS},
    Limit.TENSOR_CORES: _TENSOR_FLOPS,
}
# Arithmetic on packed or very narrow values, for which no ceiling is measured.
_UNCOUNTED = _instructions("hadd", "hmul", "hfma", "fadd2", "fmul2", "ffma2")
_UNCOUNTED += _on_tensor_cores("fp4_dst_fp32")
_MOST_UNCOUNTED = 0.1  # of the counted FLOPs; compilers use a few of them only to load constants


def _distinct(*groups: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))


REQUIRED = _distinct(
    [_NANOSECONDS, _BLOCKS, _OCCUPANCY, _ACTIVE_LANES, _MEAN_CYCLES, _MOST_CYCLES],
    PERCENT_OF_PEAK.values(),
    *_SUMS.values(),
    _FLOAT32_FLOPS,
)
OPTIONAL = _distinct(*_TENSOR_FLOPS.values(), _UNCOUNTED, _HOST_SECTORS)


def counters_from(values: Mapping[str, float]) -> Counters | None:
    """None if a value is not a number, which is how CUPTI reports a counter that it missed."""
    if not all(map(math.isfinite, values.values())):
        return None

    def total(names: Iterable[str]) -> float:
        return sum(values.get(name, 0.0) for name in names)

    utilization = {unit: values[name] / 100 for unit, name in PERCENT_OF_PEAK.items()}
    by_dtype = _FLOPS[max(_FLOPS, key=utilization.__getitem__)]
    flops = {dtype: count for dtype, names in by_dtype.items() if (count := total(names))}
    return Counters(
        seconds=values[_NANOSECONDS] * 1e-9,
        blocks=round(values[_BLOCKS]),
        utilization=utilization,
        occupancy=values[_OCCUPANCY] / 100,
        active_lanes=values[_ACTIVE_LANES],
        evenness=total([_MEAN_CYCLES]) / most if (most := total([_MOST_CYCLES])) else 1.0,
        host_sectors=total(_HOST_SECTORS),
        flops=flops if total(_UNCOUNTED) <= _MOST_UNCOUNTED * sum(flops.values()) else None,
        **{figure: total(names) for figure, names in _SUMS.items()},
    )
