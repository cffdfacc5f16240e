"""The verdicts that several features share. Each is equal to its text, such as "launch-bound"."""

from truelap.core.units import Word
from truelap.trace.limits import COMPUTE_CEILINGS, MEMORY_CEILINGS, Limit


class Bound(Word):
    """What limits the speed of a call or a training step."""

    CPU = "cpu"  # the call does no GPU work
    UNKNOWN = "unknown"
    # The GPU is the limit.
    DEVICE = "device-bound"
    TRANSFER = "transfer-bound"
    COMPUTE = "compute-bound"  # for a step without a GPU, the model's own work is the limit
    MEMORY = "memory-bound"
    UNDERFILLED = "underfilled"
    # The GPU waits.
    SYNC = "sync-bound"
    LAUNCH = "launch-bound"
    HOST = "host-bound"
    DATA = "data-bound"
    COMMUNICATION = "communication-bound"


LIMITED_BY_GPU = (Bound.DEVICE, Bound.TRANSFER, Bound.COMPUTE, Bound.MEMORY, Bound.UNDERFILLED)
# The verdict of a call whose kernels mostly have this limit. With the others its roofline decides.
BOUND_BY_LIMIT: dict[Limit | None, Bound] = {
    **dict.fromkeys((*MEMORY_CEILINGS, Limit.LAYOUT), Bound.MEMORY),
    **dict.fromkeys((*COMPUTE_CEILINGS, Limit.NO_TENSOR_CORES), Bound.COMPUTE),
    **dict.fromkeys((Limit.FEW_BLOCKS, Limit.PARTIAL_WAVE), Bound.UNDERFILLED),
}


class Speed(Word):
    """How a candidate's time compares with that of the baseline, which is the first candidate."""

    BASELINE = "baseline"
    FASTER = "faster"
    SLOWER = "slower"
    EQUIVALENT = "equivalent"
    INCONCLUSIVE = "inconclusive"
