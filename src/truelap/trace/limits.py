"""The words for what holds a kernel back. Each is equal to its text, such as "few-blocks"."""

from truelap.core.units import Word


class Limit(Word):
    # A ceiling of the hardware.
    DRAM = "dram-bandwidth"
    L2 = "l2-bandwidth"
    MEMORY = "memory-bandwidth"  # of DRAM or of L2, as it is not known which holds the data
    L1 = "l1-bandwidth"
    SHARED_MEMORY = "shared-memory-bandwidth"
    FP32 = "fp32-pipe"
    FP64 = "fp64-pipe"
    TENSOR_CORES = "tensor-cores"
    INTEGER = "integer-pipe"  # it also does comparisons and logic
    SPECIAL_FUNCTIONS = "special-function-pipe"  # exp, sin, reciprocals and conversions
    ISSUE = "instruction-issue"
    ARITHMETIC = "arithmetic"  # on a pipe that is not known
    # The kernel, or the way in which it is launched.
    NO_TENSOR_CORES = "tensor-cores-unused"
    LAYOUT = "layout-conversion"
    TOO_SHORT = "too-short"
    FEW_BLOCKS = "few-blocks"
    PARTIAL_WAVE = "partial-wave"
    UNEVEN_BLOCKS = "uneven-blocks"
    PARTIAL_WARPS = "partial-warps"
    LOW_OCCUPANCY = "low-occupancy"
    LOCAL_MEMORY = "local-memory"
    HOST_MEMORY = "host-memory"
    UNCOALESCED = "uncoalesced"
    BANK_CONFLICTS = "bank-conflicts"
    ATOMICS = "atomics"
    DIVERGENCE = "divergence"
    ACCIDENTAL_FLOAT64 = "accidental-float64"
    LATENCY = "latency"  # no unit is busy, and no fault explains that


MEMORY_CEILINGS = Limit.DRAM, Limit.L2, Limit.MEMORY, Limit.L1, Limit.SHARED_MEMORY
PLAIN_PIPES = Limit.FP32, Limit.FP64, Limit.INTEGER, Limit.SPECIAL_FUNCTIONS, Limit.ISSUE
COMPUTE_CEILINGS = *PLAIN_PIPES, Limit.TENSOR_CORES, Limit.ARITHMETIC
CEILINGS = *MEMORY_CEILINGS, *COMPUTE_CEILINGS
# A unit can be at its peak with these, but not with useful work.
WASTED_WORK = (
    Limit.LOCAL_MEMORY,
    Limit.UNCOALESCED,
    Limit.BANK_CONFLICTS,
    Limit.ATOMICS,
    Limit.DIVERGENCE,
    Limit.ACCIDENTAL_FLOAT64,
)
