"""Capturing PyTorch code as a CUDA graph, in a way that survives failure.

`torch.cuda.graph` gives up half way when a capture fails, and leaves the allocator and the random
generator in capture mode.
"""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from ctypes import byref, c_void_p
from typing import Any

from truelap.backends import pytorch
from truelap.backends.cuda import driver
from truelap.backends.cuda.driver import CudaError
from truelap.core.errors import Unavailable
from truelap.trace.model import Trace

_RELAXED = 2  # cuda.h: CU_STREAM_CAPTURE_MODE_RELAXED
_FORBIDDEN = re.compile(
    r"Synchronize|(Event|Stream)Query|WaitEvent|ElapsedTime|(Begin|End)Capture|GraphLaunch"
    r"|Malloc(?!Async)|MemAlloc(?!Async)|HostAlloc|Free(?!Async)|Memcpy(?!\w*Async)"
)


def on_capture_stream(index: int) -> AbstractContextManager[object]:
    if pytorch.current_stream(index) is None:
        raise Unavailable("only PyTorch code can be captured")
    stream = pytorch.spare_stream(index, 0)
    context: AbstractContextManager[object] = sys.modules["torch"].cuda.stream(stream)
    return context


def obstacle(rehearsal: Sequence[Trace], usual_streams: set[int]) -> str | None:
    """Why the code cannot be captured, if so, judging by ordinary calls on the capture stream.

    A broken capture runs none of its kernels, so tensors that the code keeps would hold garbage.
    """
    activities = [activity for call in rehearsal for activity in call.activities]
    streams = {activity.stream for activity in activities}
    if any(call.waits for call in rehearsal):
        return "the call waits for the GPU, which a graph cannot do"
    if any(activity.kind == "transfer" for activity in activities):
        return "the call copies to or from the host, whose memory might be freed before a replay"
    if len(streams) != 1 or streams & usual_streams:
        return "the call launches work outside PyTorch's current stream"
    names = (api_call.name for call in rehearsal for api_call in call.api_calls)
    forbidden = next(filter(_FORBIDDEN.search, names), None)
    return f"the call uses {forbidden}, which can break a capture" if forbidden else None


@contextmanager
def captured(call: Callable[[], object], index: int) -> Iterator[Callable[[], None]]:
    """Capture `call` as a CUDA graph, and yield the function that replays it."""
    torch = sys.modules["torch"]
    graph = torch.cuda.CUDAGraph()
    try:
        with on_capture_stream(index):
            # Relaxed, so that other threads' allocations are neither refused nor fatal.
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                result = call()
            finally:
                intact = _end_capture(graph, pytorch.spare_stream(index, 0))
                # Even if the code raised, what it had launched must run: it may keep the results.
                graph.replay()
        if not intact:
            raise CudaError("the capture was invalidated")
        yield graph.replay
        del result
    finally:
        torch.cuda.synchronize(index)
        graph.reset()
        torch.cuda.empty_cache()  # nothing else gives a graph's private pool back


@contextmanager
def beside_current_stream(device: Any) -> Iterator[None]:
    """Run a block on the capture stream, in order with the current stream's work."""
    cuda = sys.modules["torch"].cuda
    usual, own = cuda.current_stream(device), pytorch.spare_stream(device.index, 0)
    own.wait_stream(usual)
    try:
        with cuda.stream(own):
            yield
    finally:
        usual.wait_stream(own)


def capture(call: Callable[[], object], device: Any, after: Any = None) -> tuple[Any, Any]:
    """A graph of `call`, and the result that its `replay` refills. No kernel has run yet.

    It shares the memory of the graph `after`, if given, so it must always be replayed after that.
    """
    torch = sys.modules["torch"]
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    torch.clear_autocast_cache()  # a replay must cast the weights anew
    torch.cuda.empty_cache()  # the graph has a pool of its own, and cannot use cached blocks
    with beside_current_stream(device):
        with torch.inference_mode(False):  # or the generator may get tensors of that mode
            graph.capture_begin(pool=after and after.pool(), capture_error_mode="relaxed")
        try:
            result = call()
        finally:
            torch.clear_autocast_cache()  # the casts in it hold nothing yet
            intact = _end_capture(graph, pytorch.spare_stream(device.index, 0))
    if not intact:
        raise CudaError("the capture was invalidated")
    return graph, result


def _end_capture(graph: Any, stream: Any) -> bool:
    """End the capture whatever its state, and say whether it was intact."""
    handle = c_void_p(stream.cuda_stream)
    intact = driver.capture_status(stream.cuda_stream) == driver.CAPTURING
    if not intact:
        # PyTorch cleans up only after a capture that ends well, so give it an empty one to end.
        with suppress(CudaError):
            driver.call("cuStreamEndCapture", handle, byref(c_void_p()))
        driver.call("cuStreamBeginCapture_v2", handle, _RELAXED)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()
    return intact
