"""What a call takes as a CUDA graph."""

from dataclasses import replace
from functools import partial
from statistics import median

from truelap.backends.backend import Unavailable
from truelap.backends.cuda import graphs
from truelap.backends.devices import index_of
from truelap.core.units import first_line
from truelap.features.timing.result import Timing, are_uneven
from truelap.features.timing.result_parts import Replay
from truelap.measure.budget import Plan
from truelap.measure.device_clock import trace_calls
from truelap.measure.host_clock import sample, sample_pipelined
from truelap.measure.warmup import warm_up
from truelap.measure.workload import Job, time_calls
from truelap.results.base import estimate

_REHEARSALS = 2


def measure_graph(job: Job, plan: Plan, eager: Timing) -> Replay:
    """Raises Unavailable if the call is not safe to capture, or if capturing it fails."""
    if job.setup:
        raise Unavailable("a replay cannot take new arguments from setup")
    if len(eager.devices) > 1:
        raise Unavailable("the call uses several GPUs")
    if are_uneven(eager.kernels):
        raise Unavailable("the calls do not all launch the same work")
    index = index_of(next(iter(eager.devices)))
    try:
        with graphs.on_capture_stream(index):
            time_calls(job)  # a new stream needs its own workspaces
            rehearsal = trace_calls(job, _REHEARSALS, plan.device_limit, "api").calls
        if reason := graphs.obstacle(rehearsal, {kernel.stream for kernel in eager.kernels}):
            raise Unavailable(reason)
        job.backend.detach()
        with graphs.captured(partial(job.fn, *job.args), index) as replay:
            return _time(replace(job, fn=replay, args=(), lazy=False), plan)
    except Unavailable:
        raise
    except Exception as error:  # the user's code is fine; it only cannot run like this
        if "capturable" in str(error):
            raise Unavailable("the optimizer needs capturable=True to be captured") from None
        raise Unavailable(f"capturing it failed ({first_line(error)})") from None


def _time(job: Job, plan: Plan) -> Replay:
    pilot = warm_up(job, time_calls(job)[1], plan.shortest_pass, plan.warmup_limit).pilot
    wall = sample(job, plan.sample_count(pilot), plan.pipelined_limit).wall
    if not job.back_to_back:
        return Replay(estimate(wall), estimate(wall))
    shares = sample_pipelined(job, wall, plan.block_length(median(wall)), plan.pipelined_limit)
    return Replay(estimate(wall), estimate(shares))
