"""How much GPU memory a warm call needs, and whether it asks the driver for any."""

import re
from itertools import accumulate
from statistics import fmean

from truelap.backends import cupy, devices, jax, pytorch
from truelap.core.errors import Unavailable
from truelap.core.log import tolerating
from truelap.features.timing.result import Memory
from truelap.measure.device_clock import trace_calls
from truelap.measure.workload import Workload, time_calls

_FROM_THE_DRIVER = re.compile(r"cudaMalloc(Managed|Pitch|3D)?|cuMem(Alloc(Managed|Pitch)?|Create)")
_TRACED_CALLS = 8  # enough to average allocations that only some calls make


def measure_memory(workload: Workload, device: str, limit: float, wall: float) -> Memory:
    held = peak = allocations = None
    args, index = workload.prepare(), devices.index_of(device)
    earlier = pytorch.driver_allocations()
    with pytorch.watching_memory(index) as in_torch, cupy.watching_memory(index) as in_cupy:
        time_calls(Workload(workload.fn, args, backend=workload.backend, lazy=workload.lazy))
    torchs = (in_torch[0], [block.size for block in in_torch[1]]) if in_torch else None
    pools = [pool for pool in (torchs, in_cupy) if pool and (pool[0] or pool[1])]
    # JAX has its own GPU allocator, so with JAX unchanged pools do not mean that nothing was used.
    if pools and (jax.platform() != "gpu" or any(changes for _, changes in pools)):
        held = sum(before for before, _ in pools)
        peak = sum(max(accumulate(changes, initial=before)) for before, changes in pools)
    if wall > limit and in_torch:  # reading a trace of all its CUDA calls would take longer still
        return Memory(held, peak, pytorch.driver_allocations() - earlier)
    with tolerating("counting driver allocations", Unavailable):
        calls = trace_calls(workload, _TRACED_CALLS, limit, "api").calls
        allocations = fmean(
            sum(bool(_FROM_THE_DRIVER.fullmatch(c.name)) for c in call.api_calls) for call in calls
        )
    return Memory(held, peak, allocations)
