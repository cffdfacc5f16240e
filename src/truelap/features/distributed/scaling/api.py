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
from truelap.features.distributed.job.diagnosis import NOT_SCALING
from truelap.features.distributed.job.result import STRONG, Job, Scaling, Size
from truelap.features.distributed.scaling import analysis
from truelap.features.training import script
from truelap.features.training.processes import summarised
from truelap.results.base import Finding
from truelap.system import environment, foreground, process_tree
from truelap.watching import journal

_POLL, _TO_START = 0.1, 60.0


@dataclass(frozen=True)
class Plan:
    words: Sequence[str]
    name: str
    sizes: Sequence[int]
    gpus: int
    threads: int
    steps: int
    timeout: float
    lap: str | None = None
    scaling: str | None = None
    project: Sequence[int] = ()


def scale(plan: Plan) -> Scaling:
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
    roomy = [row for row in rows if not any(f.code in NOT_SCALING for f in row.job.findings)]
    projections = analysis.projected(roomy, work.scaling, plan.project)
    methods = {"scaling": f"{work.scaling}: {work.how}"} if any(r.speedup for r in rows) else {}
    if any(row.ranks > 1 and row.speedup and row.job.group_setup is None for row in rows):
        methods["no group"] = (
            "each rank ran by itself; that is scaling only if they shared the work"
        )
    if lap := next((size.job.lap for size in sizes if not size.error), None):
        methods["timed"] = f"the lap {lap!r}, apart from its first pass"
    if projections:
        fit = "Amdahl's law" if work.scaling == STRONG else "a step that grows with log(ranks)"
        methods["projected"] = f"by fitting {fit}; not measured, and blind to a second node"
    elif plan.project:
        methods["projected"] = "nothing: that needs two sizes whose ranks share no hardware"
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


def _one_size(plan: Plan, ranks: int) -> Size:
    with tempfile.TemporaryDirectory(prefix="truelap-", ignore_cleanup_errors=True) as made:
        folder, began = Path(made), time.monotonic()
        variables = script.variables(folder, None if plan.lap else plan.steps)
        with torchrun.started(plan.words, ranks, plan.gpus, plan.threads, variables) as launcher:
            status = _wait(launcher, folder, plan.timeout)
            # As they are now, before being ended changes them.
            stuck = dict.fromkeys(filter(process_tree.is_running, journal.beats(folder)), -15)
            journals = journal.processes(folder, stuck)
    runs = summarised(journals or [[]], plan.name, None)
    first = runs[0].rank and runs[0].rank.job
    merged = merge([run for run in runs if not run.rank or run.rank.job == first], ranks, plan.lap)
    facts = [journal.facts_in(entries) for entries in journals]
    launched = min((f["beat"].started - began for f in facts if "beat" in f), default=0.0)
    if merged.process_start is not None:
        merged = replace(merged, process_start=merged.process_start + max(0.0, launched))
    stopped = sum(bool(each.get("stopped")) for each in facts) >= ranks
    return Size(ranks, merged, _error(merged, 0 if stopped else status, plan, list(runs[0].laps)))


def _wait(launcher: "subprocess.Popen[bytes]", folder: Path, timeout: float) -> int | None:
    """None if no rank has begun a step, a lap or a collective for `timeout` seconds."""
    seen: dict[int, tuple[int, int]] = {}
    since, limit, patience = time.monotonic(), script.StepLimit(folder), max(timeout, _TO_START)
    while time.monotonic() - since < patience:
        with suppress(subprocess.TimeoutExpired):
            return launcher.wait(_POLL)
        limit.enforce(launcher.pid)
        counts = {pid: (b.collectives, b.steps) for pid, b in journal.beats(folder).items()}
        if counts != seen:
            seen, since = counts, time.monotonic()
        if any(steps > 1 for _, steps in counts.values()):
            patience = timeout
    return None


def _error(merged: Job, status: int | None, plan: Plan, laps: list[str]) -> str | None:
    if failure := next((f for f in merged.findings if f.code == "rank-failed"), None):
        return failure.message
    if status is None:
        return f"No rank made progress for {duration(plan.timeout)} or more; --timeout allows more."
    if status:
        return f"torchrun ended {foreground.describe(status)}; its errors are above."
    if not merged.latency:
        known = f"its laps are {', '.join(laps[:10])}" if laps else "it has none"
        return f"The script has no lap {plan.lap!r}; {known}." if plan.lap else "No step was seen."
    return None


def _findings(sizes: Sequence[Size]) -> Iterator[Finding]:
    for size in sizes:
        for finding in size.job.findings:
            if finding.code != "missing-ranks" or not size.error:
                yield replace(
                    finding, message=f"With {plural(size.ranks, 'rank')}: {finding.message}"
                )
