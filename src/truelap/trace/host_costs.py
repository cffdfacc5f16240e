"""What a trace's CUDA calls show of the host's time: cuDNN's planning, and the driver's memory."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from truelap.trace.model import Activity, HostCall

CUDNNS_KERNELS = re.compile(r"cudnn|fprop|[dw]grad|convolve|conv2d|winograd|nchwToNhwc|fft2d")
# cuDNN makes these calls as it picks, builds or tries kernels. With a plan at hand it makes the
# first at most twice for a kernel, and the others never.
_ASKS_ABOUT_A_KERNEL, _FEWEST_QUESTIONS = "cudaPeekAtLastError", 6
_BUILDS_OR_TRIES = ("cudaRuntimeGetVersion", "cudaEventElapsedTime", "cudaMemGetInfo")
_DRIVERS_MEMORY = re.compile(r"cudaMalloc|cudaFree|cuMem(Create|Map|Unmap|Release)")


def planning_time(work: Sequence[Activity], calls: Sequence[HostCall]) -> float:
    """The host's seconds in cuDNN's search and planning for new shapes, on the way to `work`.

    That is the time from the first sign of planning up to the launch of cuDNN's next kernel.
    """
    calls = sorted(calls, key=lambda call: call.launch)
    ids, total = [call.launch for call in calls], 0.0
    kernels = sorted((each.launch, each.name) for each in work if each.kind == "kernel")
    for (earlier, _), (launch, name) in pairwise([(0, ""), *kernels]):
        if not CUDNNS_KERNELS.search(name):
            continue
        first, last = bisect_left(ids, earlier), bisect_left(ids, launch)
        signs = [call for call in calls[first:last] if call.name in _BUILDS_OR_TRIES]
        questions = [call for call in calls[first:last] if call.name == _ASKS_ABOUT_A_KERNEL]
        signs += questions if len(questions) >= _FEWEST_QUESTIONS else []
        if signs:
            ended = calls[last].start if last < len(calls) else calls[-1].end
            total += max(0.0, ended - min(call.start for call in signs))
    return total


def allocating_time(calls: Sequence[HostCall]) -> float:
    return sum(call.end - call.start for call in calls if _DRIVERS_MEMORY.fullmatch(call.name))
