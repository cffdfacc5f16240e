"""The passes of `bench`, in order. They are separate so that no instrument disturbs another."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from truelap.backends.pytorch.team import Team, noticing_collectives
from truelap.core.log import progress
from truelap.introspect.inputs import InputWatch, NamedInputs
from truelap.measure import lockstep
from truelap.measure.budget import Budget
from truelap.measure.device_clock import GatedCalls, TracedCalls, sample_device
from truelap.measure.host_clock import Samples, sample, sample_pipelined, sample_until_steady
from truelap.measure.strain import Strain, noting_strain, planning_in_a_call, vitals_now
from truelap.measure.sync_lines import WaitsByLine, waiting_lines
from truelap.measure.warmup import Warmup, warm_up, warm_up_for, warmed
from truelap.measure.workload import Workload, first_call, on_idle_devices
from truelap.system import environment
from truelap.system.cpu import wait_for_gil
from truelap.system.nvml import Health

_CALLS_AFTER_TRACING = 4  # more warm-up: just after CUPTI detaches, short calls are up to 3x slower


@dataclass(frozen=True)
class BenchConditions:
    """What may have affected the times."""

    changed_inputs: list[str]
    health: dict[str, Health]
    environment: dict[str, Any]
    gil_wait: float | None


@dataclass(frozen=True)
class Passes:
    workload: Workload
    first_call: float
    warmup: Warmup
    device_pass: TracedCalls | GatedCalls | None
    waiting_lines: WaitsByLine
    still_attached: str | None  # why CUPTI could not be detached
    samples: Samples
    pipelined: list[float] | None
    conditions: BenchConditions
    span: float  # seconds from the start of the warm-up to the last sample
    strain: Strain | None = None  # not with ranks in lockstep


def run_passes(
    workload: Workload,
    budget: float,
    warmup_time: float | None,
    inputs_to_check: NamedInputs | None,
    group: object,
) -> Passes:
    with ExitStack() as cleanup:
        cleanup.callback(lambda: workload.backend.close())
        progress("first call")
        workload = on_idle_devices(workload)
        watch = InputWatch(inputs_to_check or dict)  # `dict()` is no inputs
        with noticing_collectives() as noticed:
            workload, first = first_call(workload)
        watch.look()

        progress("warming up")
        workload = on_idle_devices(workload)
        if groups := noticed if group is None else [group]:
            team = Team(groups[0])
            workload = replace(workload, team=team)
            budget, warmup_time = team.leaders((budget, warmup_time))
            return _in_lockstep(workload, team, first, budget, warmup_time, watch)
        plan = Budget(float(budget), workload.backend.asynchronous)
        strain = cleanup.enter_context(noting_strain())

        def warm(workload: Workload) -> Warmup:
            if warmup_time is None:
                return warm_up(workload, first, plan.shortest_pass, plan.warmup_limit, watch.look)
            return warm_up_for(workload, first, float(warmup_time))

        started = began = workload.backend.now()
        workload, warmup = warmed(workload, warm)
        if warmup_time is not None:  # a warm-up of the user's choosing comes on top of the budget
            began = workload.backend.now()
        workload = on_idle_devices(workload)
        machine = environment.describe(workload.backend.gpus())

        # Tracing comes first, so that the other clocks run after CUPTI has left the launch path.
        device_pass = still_attached = None
        lines = WaitsByLine()
        if workload.backend.asynchronous:
            progress("device time")
            host, strain.is_tracing = median(warmup.pilot.host), True
            try:
                device_pass = sample_device(workload, plan.traced_calls, plan.device_limit, host)
                traced = device_pass if isinstance(device_pass, TracedCalls) else None
                if traced and traced.saw_work and traced.waits:
                    progress("lines that wait for the GPU")
                    lines = waiting_lines(workload)
                if traced:
                    strain.planning = planning_in_a_call(workload, traced, plan.device_limit)
            finally:
                still_attached = workload.backend.detach()
            strain.is_tracing = False
            if traced and not traced.saw_work:  # so time it as CPU code
                workload.backend.close()
                workload, still_attached = replace(workload, backend=workload.backend.host()), None
                plan = replace(plan, on_gpu=False)
            elif _CALLS_AFTER_TRACING * warmup.pilot.cost <= plan.shortest_pass:
                again = sample(workload, _CALLS_AFTER_TRACING, plan.warmup_limit)
                warmup = replace(warmup, times=warmup.times + again.wall)
        health = workload.backend.health()

        progress("wall time")
        overlaps = workload.asynchronous and workload.back_to_back
        count = plan.sample_count(warmup.pilot)
        limit = plan.wall_limit(workload.backend.now() - began, overlaps)
        before = vitals_now(workload, 0)
        samples, set_aside = sample_until_steady(workload, count, limit)
        calls = (len(samples.wall) + len(set_aside)) * samples.batch
        strain.around_wall = before, vitals_now(workload, calls)
        warmup = replace(warmup, times=warmup.times + set_aside)

        pipelined = None
        if overlaps and not plan.is_wasted_on_blocks(samples):
            progress("pipelined time")
            calls = plan.block_length(median(samples.wall))
            pipelined = sample_pipelined(workload, samples.wall, calls, plan.pipelined_limit)
        span = workload.backend.now() - started
        health = {d: max(h, health[d], key=_slowness) for d, h in workload.backend.health().items()}
        watch.look()
    conditions = BenchConditions(watch.changed, health, machine, wait_for_gil())
    measured = device_pass, lines, still_attached, samples, pipelined
    return Passes(workload, first, warmup, *measured, conditions, span, strain)


def _in_lockstep(
    workload: Workload,
    team: Team,
    first: float,
    budget: float,
    warmup_time: float | None,
    watch: InputWatch,
) -> Passes:
    plan = Budget(float(budget), bool(team.most(workload.backend.asynchronous)))
    started = workload.backend.now()
    warmup = lockstep.warm_up(workload, team, plan, warmup_time)
    machine, device_pass, still_attached = environment.describe(workload.backend.gpus()), None, None
    if plan.on_gpu:
        try:
            device_pass = lockstep.sample_device(workload, plan, warmup.pilot)
        finally:
            still_attached = workload.backend.detach()
    if isinstance(device_pass, TracedCalls) and not device_pass.saw_work:
        workload.backend.close()
        workload, still_attached = replace(workload, backend=workload.backend.host()), None
    samples = lockstep.sample_wall(workload, plan, warmup.pilot)
    pipelined = lockstep.sample_back_to_back(workload, plan, warmup.pilot, samples)
    span = workload.backend.now() - started
    watch.look()
    conditions = BenchConditions(watch.changed, workload.backend.health(), machine, wait_for_gil())
    lines = WaitsByLine()  # finding them takes an extra call, which no rank may make alone
    measured = device_pass, lines, still_attached, samples, pipelined
    return Passes(workload, first, warmup, *measured, conditions, span)


def _slowness(health: Health) -> tuple[bool, int]:
    return bool(health.throttle_reasons), -(health.clock_mhz or 0)
