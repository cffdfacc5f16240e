"""`truelap scale`: an unchanged script at several numbers of ranks."""

import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from truelap.core.units import duration, plural
from truelap.features.distributed import torchrun
from truelap.features.distributed.job.analysis import merge
from truelap.features.distributed.job.result import Job
from truelap.features.distributed.scaling import analysis, result
from truelap.features.distributed.scaling.result import Scaling, ScalingKind, Size
from truelap.features.training import script
from truelap.features.training.processes import summarised
from truelap.results import findings
from truelap.results.findings import Finding, within
from truelap.system import environment, process_tree
from truelap.system.process_tree import describe_exit
from truelap.watching.journal import Journal
from truelap.watching.startup import run_folder

_POLL = 0.1  # seconds between looks at the ranks' heartbeats
_TO_START = 60.0  # seconds; the least timeout before the second step, since start-up is slow


@dataclass(frozen=True)
class ScalePlan:
    words: Sequence[str]
    name: str
    sizes: Sequence[int]
    gpus: int
    threads: int
    steps: int
    timeout: float
    lap: str | None = None
    scaling: ScalingKind | None = None
    project: Sequence[int] = ()


def scale(plan: ScalePlan) -> Scaling:
    sizes, interrupted = list[Size](), False
    try:
        for ranks in sorted(set(plan.sizes)):
            lap = next((size.job.lap for size in sizes if not size.error), plan.lap)
            sizes.append(_one_size(replace(plan, lap=lap), ranks))
            if sizes[-1].error and not sizes[-1].job.latency and sizes[-1].job.ok:
                break  # there is nothing to time, and other sizes will have no more
    except KeyboardInterrupt:
        interrupted = True
    work = analysis.work_of(sizes, plan.scaling)
    rows, found = analysis.compared(sizes, work, bool(plan.scaling)), tuple(_findings(sizes))
    unshared = [row for row in rows if not result.shares_hardware(row)]
    projections = analysis.projected(unshared, work.scaling, plan.project)
    methods = {"scaling": f"{work.scaling}: {work.how}"} if any(r.speedup for r in rows) else {}
    if result.lacks_a_group(rows):
        methods["no group"] = "the ranks ran independently; this is scaling only if they split work"
    if lap := next((size.job.lap for size in sizes if not size.error), None):
        methods["timed"] = f"the lap {lap!r}, without its first pass"
    if projections:
        strong = work.scaling == ScalingKind.STRONG
        fit = "Amdahl's law" if strong else "a step that grows with log(ranks)"
        methods["projected"] = f"by fitting {fit}; not measured, and ignores costs between nodes"
    elif plan.project:
        methods["projected"] = "nothing: --project needs two sizes whose ranks share no hardware"
    ran = next((size.job for size in sizes if size.job.latency), None)
    return Scaling(
        name=plan.name,
        rows=tuple(rows),
        scaling=work.scaling,
        unit=work.unit,
        threads=plan.threads,
        hardware=ran.hardware if ran else "",
        projections=tuple(projections),
        methods=methods,
        interrupted=interrupted,
        findings=found,
        environment=ran.environment if ran else environment.describe({}),
    )


def _one_size(plan: ScalePlan, ranks: int) -> Size:
    with tempfile.TemporaryDirectory(prefix="truelap-", ignore_cleanup_errors=True) as made:
        folder, began = Path(made), time.monotonic()
        variables = script.variables(folder, None if plan.lap else plan.steps)
        with torchrun.started(plan.words, ranks, plan.gpus, plan.threads, variables) as launcher:
            status = _wait(launcher, folder, plan.timeout)
            # Read the journals before the ranks are ended. Those still running will get SIGTERM.
            running = filter(process_tree.is_running, run_folder.heartbeats(folder))
            journals = run_folder.journals(folder, dict.fromkeys(running, -15))
    runs = summarised(journals or [Journal()], lambda _: plan.name)
    first = runs[0].rank and runs[0].rank.job
    merged = merge([run for run in runs if not run.rank or run.rank.job == first], ranks, plan.lap)
    facts = [journal.facts for journal in journals]
    launched = min((own.heartbeat.started - began for own in facts if own.heartbeat), default=0.0)
    if merged.process_start is not None:
        merged = replace(merged, process_start=merged.process_start + max(0.0, launched))
    stopped = sum(own.stopped for own in facts) >= ranks
    return Size(ranks, merged, _error(merged, 0 if stopped else status, plan, list(runs[0].laps)))


def _wait(launcher: "subprocess.Popen[bytes]", folder: Path, timeout: float) -> int | None:
    """torchrun's exit status, or None if no rank makes progress for `timeout` seconds."""
    seen: dict[int, tuple[int, int]] = {}
    since, limit, patience = time.monotonic(), script.StepLimit(folder), max(timeout, _TO_START)
    while time.monotonic() - since < patience:
        with suppress(subprocess.TimeoutExpired):
            return launcher.wait(_POLL)
        limit.enforce(launcher.pid)
        counts = {pid: (b.collectives, b.steps) for pid, b in run_folder.heartbeats(folder).items()}
        if counts != seen:
            seen, since = counts, time.monotonic()
        if any(steps > 1 for _, steps in counts.values()):
            patience = timeout
    return None


def _error(merged: Job, status: int | None, plan: ScalePlan, laps: list[str]) -> str | None:
    if failure := findings.rank_failed.among(merged.findings):
        return failure.message
    if status is None:
        return f"No rank made progress for {duration(plan.timeout)} or more; raise --timeout."
    if status:
        return f"torchrun ended {describe_exit(status)}; its errors are above."
    if not merged.latency:
        known = f"its laps are {', '.join(laps[:10])}" if laps else "it has none"
        return f"The script has no lap {plan.lap!r}; {known}." if plan.lap else "No step was seen."
    return None


def _findings(sizes: Sequence[Size]) -> Iterator[Finding]:
    for size in sizes:
        for finding in size.job.findings:
            if finding.code != findings.missing_ranks.code or not size.error:
                yield within(finding, f"With {plural(size.ranks, 'rank')}", job_size=size.ranks)
