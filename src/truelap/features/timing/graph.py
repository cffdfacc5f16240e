"""What a call takes as a CUDA graph."""

from dataclasses import replace
from functools import partial
from statistics import median

from truelap.backends.cuda import graphs
from truelap.backends.devices import index_of
from truelap.core.errors import Unavailable, first_line
from truelap.core.estimate import estimate
from truelap.core.log import log
from truelap.features.timing.result import Replay, Timing
from truelap.measure.budget import Budget
from truelap.measure.device_clock import trace_calls
from truelap.measure.host_clock import sample, sample_pipelined
from truelap.measure.warmup import warm_up
from truelap.measure.workload import Workload, time_calls
from truelap.trace.kernel_table import are_uneven

_REHEARSALS = 2  # calls traced before capture; two also show what every other call does


def measure_graph(workload: Workload, plan: Budget, eager: Timing) -> Replay:
    """Raises Unavailable if the call is not safe to capture, or if capturing it fails."""
    if workload.setup:
        raise Unavailable("a replay cannot take new arguments from setup")
    if len(eager.devices) > 1:
        raise Unavailable("the call uses several GPUs")
    if are_uneven(eager.kernels):
        raise Unavailable("the calls do not all launch the same work")
    index = index_of(next(iter(eager.devices)))
    try:
        with graphs.on_capture_stream(index):
            time_calls(workload)  # a new stream needs its own workspaces
            rehearsal = trace_calls(workload, _REHEARSALS, plan.device_limit, "api").calls
        if reason := graphs.obstacle(rehearsal, {kernel.stream for kernel in eager.kernels}):
            raise Unavailable(reason)
        workload.backend.detach()
        with graphs.captured(partial(workload.fn, *workload.args), index) as replay:
            return _time_replays(replace(workload, fn=replay, args=(), lazy=False), plan)
    except Unavailable:
        raise
    except Exception as error:  # the user's code works; only capturing it fails
        log("capturing a CUDA graph failed", error)
        if "capturable" in str(error):
            raise Unavailable("the optimizer needs capturable=True to be captured") from None
        raise Unavailable(f"capturing it failed ({first_line(error)})") from None


def _time_replays(workload: Workload, plan: Budget) -> Replay:
    pilot = warm_up(workload, time_calls(workload)[1], plan.shortest_pass, plan.warmup_limit).pilot
    wall = sample(workload, plan.sample_count(pilot), plan.pipelined_limit).wall
    if not workload.back_to_back:
        return Replay(estimate(wall), estimate(wall))
    shares = sample_pipelined(workload, wall, plan.block_length(median(wall)), plan.pipelined_limit)
    return Replay(estimate(wall), estimate(shares))
