"""Turning a process's journal into its result."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from truelap.core.estimate import Estimate
from truelap.core.stats.series import regrouped
from truelap.core.units import duration, plural
from truelap.features.training import (
    gpu_step,
    named_causes,
    rank,
    result,
    segments,
    slow_lines,
    stage_costs,
    steady,
    whole_run,
)
from truelap.features.training.generation import generation_of
from truelap.features.training.result import STEPS_KEY, Apart, Aside, Run
from truelap.features.training.steady import count, estimate_of, mean_of, total_time
from truelap.features.training.verdict import Ledger
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.results.verdicts import Bound
from truelap.system import environment
from truelap.trace import timeline
from truelap.trace.tensor_cores import on_busiest_gpu, slow_float32_share
from truelap.watching import journal
from truelap.watching.journal import PHASES, GpuStep, Journal, Loaders, ProcessFacts, StepSums
from truelap.watching.outliers import host_time, length

_UNITS = {journal.TRAINING: result.TRAINING_STEP, journal.EVALUATION: result.INFERENCE_STEP}
_HISTORY = 100  # the most stretches in `Run.history`: enough for a chart
_KERNELS_KEPT = 20  # in `Run.kernels`, as their full names are long
_STALLED = 3.0  # seconds without a step, and three times the longest so far
_RUNS_AHEAD = 0.05  # of a step; if the host is ahead of the GPU by more, the report says so
_EXPLAINED = 0.5  # of the wait for data; stages that add up to less are not what causes it
_EXPLAINED_BY_WORKERS = 0.75  # likewise, but more, since workers also load during the step


def summarise(recorded: Journal, name: str, ended: str | None = None) -> Run:
    facts, (laps, lap_counts) = recorded.facts, _laps(recorded.rows)
    rows = [row for row in recorded.rows if row.kind not in journal.NOT_STEPS]
    kind = steady.main_kind(rows)
    rows = named_causes.with_estimates(rows, kind, recorded)
    loaders = recorded.loaders.get(kind or "", Loaders("", {}))
    workers = max((setting.workers for setting in loaders.settings), default=None)
    cut = partial(segments.stretches, settings=loaders.settings, vitals=recorded.vitals)
    found = steady.sort(rows, workers or 0, journal.EVALUATION in recorded.loaders, cut)
    gpus = facts.gpus or {}
    described = {**(facts.environment or environment.describe({})), "gpus": gpus}
    run = Run(
        name=name,
        environment=described,
        hardware=(not gpus and facts.other_accelerator) or environment.hardware(described),
        steps=count(found.steps),
        updates=round(sum(row.sums[journal.UPDATES] for row in found.steps)),
        unit=_UNITS.get(found.kind or journal.TRAINING, result.BATCH),
        step=None,
        phases={},
        verdict=Bound.UNKNOWN,
        gain=None,
        workers=workers,
        laps={lap: estimate_of(own, host_time) for lap, own in laps.items()},
        device_laps=dict(_device_laps(laps)),
        lap_counts=lap_counts,
        findings=tuple(_about_watching(facts, bool(found.steady), bool(laps))),
        ended=ended,
        timeline=_timeline(recorded, found.kind or ""),
        peak_memory=facts.peak_memory,
        of_script=bool(facts.pid),
        generation=generation_of(recorded.rows, facts),
    )
    timed = {lap: rank.timed_lap(own) for lap, own in laps.items()}
    if found.steady:
        rows, cycle = steady.in_whole_cycles(found.steady, workers or 0)
        run = _with_whole_run(run, found, recorded)
        run, ledger = _with_steps(run, rows, cycle, recorded, loaders)
        named = named_causes.about_causes(found, recorded)
        changes = segments.about_speed(run.segments, found.stretches, _traced(recorded, found.kind))
        run = replace(run, findings=(*named, *changes, *run.findings))
        run = whole_run.with_causes(run, found, rows, {each.code for each in named}, ledger)
        run = _with_loading(run, recorded, loaders)
        # Late in a long run, rows come seldom.
        usual = max(total_time([row]) for row in found.steps[1:] or found.steps)
        if facts.silent > max(_STALLED, 3 * usual):
            run = replace(run, stalled=facts.silent)
        exposed = run.device.exposed if run.device else 0.0
        timed[STEPS_KEY] = rank.timed_steps(rows, found, exposed)
    return replace(run, rank=rank.rank_of(facts, timed))


def _laps(rows: Sequence[StepSums]) -> tuple[dict[str, list[StepSums]], dict[str, int]]:
    """Each lap's rows, without those that tracing has slowed if it has others, and its count."""
    every = defaultdict[str, list[StepSums]](list)
    for row in rows:
        if row.kind in (journal.LAP, journal.TRACED_LAP):
            every[row.label].append(row)
    untraced = {lap: [row for row in own if row.kind == journal.LAP] for lap, own in every.items()}
    return {lap: untraced[lap] or every[lap] for lap in every}, {n: count(every[n]) for n in every}


def _with_whole_run(run: Run, found: steady.SortedSteps, recorded: Journal) -> Run:
    apart = {name: _apart(name, own) for name, own in found.apart.items()}
    whole, elapsed = Apart(count(found.steady), total_time(found.steady)), recorded.facts.elapsed
    in_steps = whole.time + sum(group.time for group in apart.values())
    cycles = [
        own._replace(rows=steady.in_whole_cycles(own.rows, own.workers)[0])
        for own in found.stretches
    ]
    return replace(
        run,
        apart=apart,
        steady=whole,
        after_loop=None if elapsed is None else max(0.0, elapsed - in_steps),
        segments=tuple(segments.segments_of(cycles, run.steps, recorded.vitals)),
    )


def _traced(recorded: Journal, kind: str | None) -> list[GpuStep]:
    traced = [entry for entry in recorded.gpu_steps if entry.kind == kind]
    return [entry for entry in traced if entry.busy is not None] or traced


def _device_laps(laps: dict[str, list[StepSums]]) -> Iterator[tuple[str, Estimate]]:
    for name, rows in laps.items():
        if on_gpu := [row for row in rows if row.sums[journal.GPU_TIMED]]:
            yield name, estimate_of(on_gpu, length)


def _about_watching(facts: ProcessFacts, has_steps: bool, has_laps: bool) -> Iterator[Finding]:
    if facts.fault:
        yield findings.watch_failed(error=facts.fault)
    if not has_steps:
        yield findings.no_steps(has_laps=has_laps)
    elif facts.untraced:
        reason, remedy = facts.untraced
        yield findings.tracing_unavailable(reason=reason, remedy=remedy, used_events=True)


def _timeline(recorded: Journal, kind: str) -> timeline.Timeline | None:
    first, traced = recorded.facts.first_steps, recorded.traced.get(kind)
    if not first or not any(first.rows.values()):
        return None
    trace, launches = (traced.trace, traced.launches) if traced else (None, 0)
    return timeline.of_steps(first.rows, first.epoch, trace, launches)


def _with_steps(
    run: Run, rows: list[StepSums], cycle: int, recorded: Journal, loaders: Loaders
) -> tuple[Run, Ledger]:
    """The run with all that follows from its steady steps, which are `rows`."""
    facts, workers, has_loader = recorded.facts, run.workers or 0, bool(loaders.workers)
    step = estimate_of(rows, length, cycle)
    host = {phase: mean_of(rows, column) for column, phase in enumerate(PHASES)}
    traced = _traced(recorded, rows[0].kind)
    if traced and traced[0].busy is not None and not any(entry.launches for entry in traced):
        traced = []  # the program has a GPU, but its steps do not use it
        facts = replace(facts, gpus=None)
    weighted = gpu_step.weighted(traced, mean_of(rows, journal.UPDATES), run.segments)
    device, kernels = gpu_step.device_of(weighted, host), gpu_step.kernels_of(weighted)
    device = device and gpu_step.capped(device, host, step.mean)
    lines = slow_lines.of_steady_step(rows, step.mean, traced, has_loader)
    lines = tuple(replace(n, time=min(n.time, host[n.phase])) if n.waits else n for n in lines)
    phases, methods = _reconciled(host, rows, step.mean, has_loader)
    untimed = device is None and bool(facts.gpus or facts.other_accelerator)
    queued = max(0.0, step.mean - sum(host.values()))
    own = phases | {"other": max(0.0, phases["other"] - queued)}
    zipped = loaders.zipped or 1
    costs = stage_costs.of_a_step(recorded.stages, loaders.workers, zipped)
    if costs and zipped > 1:
        methods["zipped"] = f"the stages are summed over {zipped} loaders, read side by side"
    run = replace(
        run,
        step=step,
        phases=phases,
        device=device,
        kernels=tuple(kernels[:_KERNELS_KEPT]),
        samples=mean_of(rows, journal.SAMPLES) or None,
        lines=lines,
        stages=costs.stages if costs else {},
        has_loader=has_loader,
        history=_history(rows),
        methods=dict(_methods(rows, cycle, traced, facts, untimed)) | methods,
    )
    more = list(slow_lines.about_lines(run, step.mean))
    if share := slow_float32_share(on_busiest_gpu(kernels), step.mean, facts.gpus or {}):
        more.append(findings.slow_precision(share=share))
    if costs and workers and (ran := mean_of(rows, journal.RAN)):
        more += stage_costs.about_contention(
            compute=sum(host.values()) - host["data"],
            ran=ran,
            queued=mean_of(rows, journal.QUEUED),
            workers=workers,
            worker_cores=costs.cpu / step.mean,
            threads=facts.threads or 1,
            cores=facts.cores or math.inf,
        )
    ledger = Ledger(own, bool(workers) or facts.reads_ahead, untimed)
    return replace(run, findings=(*run.findings, *more)), ledger


def _with_loading(run: Run, recorded: Journal, loaders: Loaders) -> Run:
    """Say so if the loop waits for data far longer than the stages of loading take."""
    costs = stage_costs.of_a_step(recorded.stages, loaders.workers, loaders.zipped or 1)
    if not costs or run.verdict != Bound.DATA:
        return run
    fewest_workers = min(setting.workers for setting in loaders.settings)
    fewest_workers = min(fewest_workers, *loaders.workers.values())
    explained = costs.batch_interval(fewest_workers)
    if explained >= (_EXPLAINED_BY_WORKERS if fewest_workers else _EXPLAINED) * run.phases["data"]:
        return run
    note = f"the stages explain {duration(explained)} of the wait for data"
    return replace(run, stages_explain_wait=False, methods=run.methods | {"stages": note})


def _apart(name: str, rows: Sequence[StepSums]) -> Apart:
    if name == Aside.TRACED:  # truelap itself lengthens these steps, so blame no line or phase
        return Apart(count(rows), total_time(rows))
    return Apart(count(rows), total_time(rows), slow_lines.hottest(rows), steady.main_phase(rows))


def _reconciled(
    host: dict[str, float], rows: Sequence[StepSums], step: float, has_loader: bool
) -> tuple[dict[str, float], dict[str, str]]:
    """The phases, adjusted to add up to the step, and notes on the adjustments."""
    phases, notes = dict(host), {}
    moved = host["other"] * slow_lines.loading_share(slow_lines.sampled(rows), has_loader)
    phases["data"], phases["other"] = host["data"] + moved, host["other"] - moved
    if not has_loader:
        how = "the time sampled in the loop's `for`" if moved else 'counted in "other"'
        notes["data"] = f"no DataLoader was seen, so loading is {how}"
    ahead = step - (total := sum(host.values()))
    if ahead < 0:
        return {phase: time * step / total for phase, time in phases.items()}, notes
    phases["other"] += ahead
    if ahead > _RUNS_AHEAD * step:
        lead = f"{duration(ahead)} a step"
        notes["other"] = f'the host runs ahead of the GPU by {lead}, which is counted in "other"'
    return phases, notes


def _history(rows: Sequence[StepSums]) -> dict[str, tuple[float, ...]]:
    counts, size = [row.steps for row in rows], math.ceil(count(rows) / _HISTORY)
    history = {}
    for column, phase in enumerate(PHASES):
        means = [row.sums[column] / row.steps for row in rows]
        history[phase] = tuple(round(time, 7) for time in regrouped(means, counts, size))
    return history


def _methods(
    rows: list[StepSums], cycle: int, traced: list[GpuStep], facts: ProcessFacts, untimed: bool
) -> Iterator[tuple[str, str]]:
    text = f"means of {plural(count(rows), 'steady step')}"
    if not rows[0].first:
        text = "the first step alone, which includes start-up"
    elif rows[0].label == journal.CUT_SHORT:
        text = "the last step alone, up to its last PyTorch call"
    yield "step", text + (f", with the median over groups of {cycle}" if cycle > 1 else "")
    if traced:
        how = "CUPTI" if traced[0].busy is not None else "CUDA events, with gaps between kernels,"
        yield "device", f"GPU time by {how} in {plural(len(traced), 'step')}"
    elif untimed:
        reason = "the run was too short" if facts.gpus else "only NVIDIA GPUs can be traced"
        yield "device", f"GPU time not measured: {reason}"
    if facts.ignored_step_limit and rows[0].kind != journal.TRAINING:
        rule = "inference steps count only if the script makes no optimizer"
        yield "steps", f"--steps did not stop the script, as no training step ran: {rule}"
    if why := facts.still_attached:
        yield "launches", f"CUPTI stayed attached, which slows each launch a little ({why})"
    if facts.replays_graphs:
        yield "forward", "a CUDA graph's replay counts as forward, whatever it holds"
    if missing := facts.missing_hooks:
        yield "hooks", f'this PyTorch lacks {", ".join(missing)}, so that time counts as "other"'
