"""The passes of `bench`, in order. They are separate so that no instrument disturbs another."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from truelap.backends.pytorch.team import Team, noticing_collectives
from truelap.introspect.inputs import InputWatch, NamedInputs
from truelap.measure import lockstep
from truelap.measure.budget import Plan
from truelap.measure.device_clock import Gated, Traced, sample_device
from truelap.measure.host_clock import Samples, sample, sample_pipelined, sample_until_steady
from truelap.measure.sync_lines import Waits, waiting_lines
from truelap.measure.warmup import Warmup, warm_up, warm_up_for, warmed
from truelap.measure.workload import Job, first_call, on_idle_devices
from truelap.system import environment
from truelap.system.gil import wait_for_gil
from truelap.system.nvml import Health

_AFTER_TRACING = 4  # short calls are up to three times slower just after CUPTI has left
Progress = Callable[[str], None]
"""Told of each stage as it begins, never while a clock runs."""


def silent(stage: str) -> None:
    pass


@dataclass(frozen=True)
class Measured:
    job: Job
    first_call: float
    warmup: Warmup
    device_pass: Traced | Gated | None
    waiting_lines: Waits
    still_attached: str | None
    samples: Samples
    pipelined: list[float] | None
    changed_inputs: list[str]
    health: dict[str, Health]
    environment: dict[str, Any]
    gil_wait: float | None


def run_passes(
    job: Job,
    budget: float,
    warmup_time: float | None,
    progress: Progress,
    inputs: NamedInputs,
    group: object = None,
) -> Measured:
    with ExitStack() as cleanup:
        cleanup.callback(lambda: job.backend.close())
        progress("first call")
        job = on_idle_devices(job)
        watch = InputWatch(inputs)
        with noticing_collectives() as noticed:
            job, first = first_call(job)
        watch.look()

        progress("warming up")
        job = on_idle_devices(job)
        if groups := noticed if group is None else [group]:
            job = replace(job, team=(team := Team(groups[0])))
            return _in_lockstep(job, team, first, *team.leaders((budget, warmup_time)), watch)
        plan = Plan(float(budget), job.backend.asynchronous)

        def warm(job: Job) -> Warmup:
            if warmup_time is None:
                return warm_up(job, first, plan.shortest_pass, plan.warmup_limit, watch.look)
            return warm_up_for(job, first, float(warmup_time))

        began = job.backend.now()
        job, warmup = warmed(job, warm)
        if warmup_time is not None:  # a warm-up of the user's choosing comes on top of the budget
            began = job.backend.now()
        job = on_idle_devices(job)
        machine = environment.describe(job.backend.gpus())

        # Tracing comes first, so that the other clocks run after CUPTI has left the launch path.
        device_pass = still_attached = None
        lines = Waits()
        if job.backend.asynchronous:
            progress("device time")
            host = median(warmup.pilot.host)
            try:
                device_pass = sample_device(job, plan.traced_calls, plan.device_limit, host)
                if isinstance(device_pass, Traced) and device_pass.saw_work and device_pass.waits:
                    lines = waiting_lines(job)
            finally:
                still_attached = job.backend.detach()
            if isinstance(device_pass, Traced) and not device_pass.saw_work:
                job.backend.close()
                job, still_attached = replace(job, backend=job.backend.host()), None
                plan = replace(plan, on_gpu=False)
            elif _AFTER_TRACING * warmup.pilot.cost <= plan.shortest_pass:
                again = sample(job, _AFTER_TRACING, plan.warmup_limit)
                warmup = replace(warmup, times=warmup.times + again.wall)
        health = job.backend.health()

        progress("wall time")
        overlaps = job.asynchronous and job.back_to_back
        count = plan.sample_count(warmup.pilot)
        limit = plan.wall_limit(job.backend.now() - began, overlaps)
        samples, set_aside = sample_until_steady(job, count, limit)
        warmup = replace(warmup, times=warmup.times + set_aside)

        pipelined = None
        if overlaps:
            progress("pipelined time")
            calls = plan.block_length(median(samples.wall))
            pipelined = sample_pipelined(job, samples.wall, calls, plan.pipelined_limit)
        health = {d: max(h, health[d], key=_slowness) for d, h in job.backend.health().items()}
        watch.look()
    return Measured(
        job,
        first,
        warmup,
        device_pass,
        lines,
        still_attached,
        samples,
        pipelined,
        watch.changed,
        health,
        machine,
        wait_for_gil(),
    )


def _in_lockstep(
    job: Job, team: Team, first: float, budget: float, warmup_time: float | None, watch: InputWatch
) -> Measured:
    plan = Plan(float(budget), bool(team.most(job.backend.asynchronous)))
    warmup = lockstep.warm_up(job, team, plan, warmup_time)
    machine, device_pass, still_attached = environment.describe(job.backend.gpus()), None, None
    if plan.on_gpu:
        try:
            device_pass = lockstep.sample_device(job, plan, warmup.pilot)
        finally:
            still_attached = job.backend.detach()
    if isinstance(device_pass, Traced) and not device_pass.saw_work:
        job.backend.close()
        job, still_attached = replace(job, backend=job.backend.host()), None
    samples = lockstep.sample_wall(job, plan, warmup.pilot)
    pipelined = lockstep.sample_back_to_back(job, plan, warmup.pilot, samples)
    watch.look()
    return Measured(
        job, first, warmup, device_pass, Waits(), still_attached, samples, pipelined,
        watch.changed, job.backend.health(), machine, wait_for_gil(),
    )  # fmt: skip


def _slowness(health: Health) -> tuple[bool, int]:
    return bool(health.throttle_reasons), -(health.clock_mhz or 0)
