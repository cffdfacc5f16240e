"""How much GPU memory a warm call needs, and whether it asks the driver for any."""

import re
from contextlib import suppress
from itertools import accumulate
from statistics import fmean

from truelap.backends import cupy, devices, jax, pytorch
from truelap.backends.backend import Unavailable
from truelap.features.timing.result_parts import Memory
from truelap.measure.device_clock import trace_calls
from truelap.measure.workload import Job, time_calls

_FROM_THE_DRIVER = re.compile(r"cudaMalloc(Managed|Pitch|3D)?|cuMem(Alloc(Managed|Pitch)?|Create)")
_CALLS = 8


def measure_memory(job: Job, device: str, limit: float) -> Memory:
    held = peak = allocations = None
    args, index = job.prepare(), devices.index_of(device)
    with pytorch.watching_memory(index) as in_torch, cupy.watching_memory(index) as in_cupy:
        time_calls(Job(job.fn, args, backend=job.backend, lazy=job.lazy))
    pools = [pool for pool in (in_torch, in_cupy) if pool and (pool[0] or pool[1])]
    # Beside JAX, pools that stood still do not show that the call took nothing.
    if pools and (jax.platform() != "gpu" or any(changes for _, changes in pools)):
        held = sum(before for before, _ in pools)
        peak = sum(max(accumulate(changes, initial=before)) for before, changes in pools)
    with suppress(Unavailable):
        calls = trace_calls(job, _CALLS, limit, "api").calls
        allocations = fmean(
            sum(bool(_FROM_THE_DRIVER.fullmatch(name)) for name in call.api_calls) for call in calls
        )
    return Memory(held, peak, allocations)
