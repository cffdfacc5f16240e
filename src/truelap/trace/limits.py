"""The words for what holds a kernel back. Each is equal to its text, such as "few-blocks"."""

from truelap.core.units import Word


class Limit(Word):
    # A ceiling of the hardware.
    DRAM = "dram-bandwidth"
    L2 = "l2-bandwidth"
    MEMORY = "memory-bandwidth"  # of DRAM or of L2, as it is not known which holds the data
    FP32 = "fp32-pipe"
    FP64 = "fp64-pipe"
    TENSOR_CORES = "tensor-cores"
    ARITHMETIC = "arithmetic"  # on a pipe that is not known
    # The kernel, or the way in which it is launched.
    NO_TENSOR_CORES = "tensor-cores-unused"
    LAYOUT = "layout-conversion"
    TOO_SHORT = "too-short"
    FEW_BLOCKS = "few-blocks"
    PARTIAL_WAVE = "partial-wave"
    PARTIAL_WARPS = "partial-warps"
    LOW_OCCUPANCY = "low-occupancy"
    LOCAL_MEMORY = "local-memory"


MEMORY_CEILINGS = Limit.DRAM, Limit.L2, Limit.MEMORY
COMPUTE_CEILINGS = Limit.FP32, Limit.FP64, Limit.TENSOR_CORES, Limit.ARITHMETIC
CEILINGS = *MEMORY_CEILINGS, *COMPUTE_CEILINGS
