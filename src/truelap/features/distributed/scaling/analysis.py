"""The speed-up and efficiency of jobs of several sizes, and where efficiency is lost."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from truelap.core.estimate import Signed
from truelap.core.stats.groups import fit_line
from truelap.features.distributed.job.result import Job
from truelap.features.distributed.scaling.result import Projection, ScalingKind, Size

_SAME_WITHIN = 0.1  # relative difference; batches and lap counts need not divide evenly by ranks


class WorkSharing(NamedTuple):
    scaling: ScalingKind
    how: str  # the reason for `scaling`, for the report
    unit: str  # what the throughput counts
    shares_laps: bool = False  # whether each pass through the lap is one rank's alone


def work_of(sizes: Sequence[Size], stated: ScalingKind | None) -> WorkSharing:
    jobs = [size.job for size in sizes if not size.error]
    counted = bool(jobs) and all(job.samples for job in jobs)
    unit = "samples" if counted else "laps" if any(job.lap for job in jobs) else "steps"
    passes = [sum(member.steps for member in job.members) for job in jobs]
    if unit == "laps" and len(jobs) > 1 and _is_constant(passes):
        how = "the ranks share out the passes through the lap"
        return WorkSharing(stated or ScalingKind.STRONG, how, unit, shares_laps=True)
    if stated:
        return WorkSharing(stated, "as --scaling says", unit)
    if not counted:
        how = "assumed, as no batch was seen; if each rank has its own work, give --scaling weak"
        return WorkSharing(ScalingKind.STRONG, how, unit)
    # With accumulation, what counts is the batch of a whole update.
    batches = [(job.samples or 0) * round(job.steps_per_update or 1) for job in jobs]
    if _is_constant([batch / job.ranks for batch, job in zip(batches, jobs, strict=True)]):
        return WorkSharing(ScalingKind.WEAK, "each rank's batch stays the same", unit)
    if _is_constant(batches):
        return WorkSharing(ScalingKind.STRONG, "the ranks share out the same batch", unit)
    return WorkSharing(ScalingKind.MIXED, "each rank's batch and the total both change", unit)


def _is_constant(amounts: Sequence[float]) -> bool:
    return max(amounts) <= (1 + _SAME_WITHIN) * min(amounts)


def compared(sizes: Sequence[Size], work: WorkSharing, stated: bool) -> list[Size]:
    """The sizes with their throughput, speed-up, efficiency and losses filled in."""
    base = next((size.job for size in sizes if not size.error), None)

    def work_in_step(job: Job) -> float:
        assert base
        if job.samples and work.unit == "samples" and not stated:
            return job.samples
        first = base.samples or 1 if work.unit == "samples" else 1
        if work.scaling == ScalingKind.WEAK or work.shares_laps:
            return first * job.ranks / (base.ranks if work.unit == "samples" else 1)
        return first

    def against_base(size: Size) -> Size:
        job = size.job
        if size.error or not (base and base.latency and job.latency and job.latency.mean):
            return size
        step, throughput = job.latency.mean, work_in_step(job) / job.latency.mean
        speedup = throughput / (work_in_step(base) / base.latency.mean)
        efficiency = speedup * base.ranks / job.ranks
        shrink = efficiency * step / base.latency.mean  # what perfect scaling does to a step
        lost = {
            part: Signed((getattr(job, part) - shrink * getattr(base, part)) / step)
            for part in ("communication", "waiting", "compute")
        }
        return replace(
            size, throughput=throughput, speedup=speedup, efficiency=efficiency, lost=lost
        )

    return [against_base(size) for size in sizes]


def projected(sizes: Sequence[Size], scaling: str, wanted: Sequence[int]) -> list[Projection]:
    """Fit Amdahl's law to strong scaling, and otherwise a step that is linear in log(ranks)."""
    known = [(size.ranks, size.speedup) for size in sizes if size.speedup]
    if len(known) < 2:
        return []
    base = known[0][0]

    def point(ranks: int, speedup: float) -> tuple[float, float]:
        if scaling == ScalingKind.STRONG:
            return base / ranks, 1 / speedup
        return math.log2(ranks), ranks / base / speedup

    intercept, slope = fit_line(*zip(*(point(*each) for each in known), strict=True))
    found = []
    for ranks in wanted:
        time = intercept + slope * point(ranks, 1)[0]
        ideal = ranks / base
        work = 1 if scaling == ScalingKind.STRONG else ideal  # in a step, relative to the base
        speedup = min(ideal, work / time) if time > 0 else ideal
        found.append(Projection(ranks, speedup, speedup / ideal))
    return found
