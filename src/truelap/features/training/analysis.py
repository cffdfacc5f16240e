"""From a process's journal to its result."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from truelap.core.stats.series import regrouped
from truelap.core.units import duration, plural
from truelap.features.timing.diagnosis import about_tracing
from truelap.features.training import diagnosis, rank, slow_lines, stage_costs, steady
from truelap.features.training.result import (
    BATCH,
    INFERENCE_STEP,
    TRAINING_STEP,
    Apart,
    Device,
    Run,
)
from truelap.features.training.steady import count, estimate_of, mean_of, total_time
from truelap.features.training.verdict import judge
from truelap.results.base import Estimate, Finding
from truelap.system import environment
from truelap.trace import building
from truelap.watching import journal
from truelap.watching.journal import LAP, PACE, PACED, PHASES, Entry, Row, Traced, facts_in
from truelap.watching.outliers import host_time, length

_UNITS = {journal.TRAINING: TRAINING_STEP, journal.EVALUATION: INFERENCE_STEP}
_HISTORY = 100
_RUNS_AHEAD = 0.05
# Workers run beside the step, so stages that bound it would take longer than the whole wait.
_EXPLAINED, _EXPLAINED_BY_WORKERS = 0.5, 0.75


def summarise(entries: Sequence[Entry], name: str, ended: str | None = None) -> Run:
    facts, rows = facts_in(entries), [entry for entry in entries if isinstance(entry, Row)]
    laps = laps_in(rows)
    rows = [row for row in rows if row.kind != LAP]
    loaders = facts.get(f"{steady.main_kind(rows)} loaders", {})
    workers = max(loaders.values(), default=None)
    found = steady.sort(rows, workers or 0, f"{journal.EVALUATION} loaders" in facts)
    gpus = facts.get("gpus", {})
    described = {**(facts.get("environment") or environment.describe({})), "gpus": gpus}
    run = Run(
        name=facts.get("name") or name,
        environment=described,
        hardware=(not gpus and facts.get("accelerator")) or environment.hardware(described),
        steps=count(found.steps),
        updates=round(sum(row.sums[journal.UPDATES] for row in found.steps)),
        unit=_UNITS.get(found.kind or journal.TRAINING, BATCH),
        step=None,
        phases={},
        verdict="unknown",
        gain=None,
        workers=workers,
        laps={
            lap: estimate_of(own, [host_time(row.sums, row.steps) for row in own])
            for lap, own in laps.items()
        },
        device_laps=dict(_device_laps(laps)),
        lap_counts={lap: count(own) for lap, own in laps.items()},
        findings=tuple(_about_watching(facts, bool(found.steady), bool(laps))),
        ended=ended,
        timeline=building.of_run(facts, found.kind),
    )
    timed = {lap: rank.timed_lap(own) for lap, own in laps.items()}
    if found.steady:
        rows, cycle = steady.in_whole_cycles(found.steady, workers or 0)
        run = _with_steps(run, found, rows, cycle, entries, loaders)
        exposed = run.device.exposed if run.device else 0.0
        timed[rank.STEPS] = rank.timed_steps(rows, found, exposed)
    return replace(run, rank=rank.rank_of(facts, timed))


def laps_in(rows: Sequence[Row]) -> dict[str, list[Row]]:
    laps = defaultdict(list)
    for row in rows:
        if row.kind == LAP:
            laps[row.label].append(row)
    return laps


def _device_laps(laps: dict[str, list[Row]]) -> Iterator[tuple[str, Estimate]]:
    for name, rows in laps.items():
        if paced := [row for row in rows if row.sums[PACED]]:
            yield name, estimate_of(paced, [row.sums[PACE] / row.sums[PACED] for row in paced])


def _about_watching(facts: dict[str, Any], has_steps: bool, has_laps: bool) -> Iterator[Finding]:
    if "fault" in facts:
        yield from diagnosis.about_fault(facts["fault"])
    if not has_steps:
        yield from diagnosis.about_no_steps(has_laps)
    elif "untraced" in facts:
        reason, remedy = facts["untraced"]
        outcome = "From then on, GPU times come from events, which count the gaps between kernels."
        yield about_tracing(reason, outcome, remedy)


def _with_steps(
    run: Run,
    found: steady.Sorted,
    rows: list[Row],
    cycle: int,
    entries: Sequence[Entry],
    loaders: dict[int, int],
) -> Run:
    facts, workers = facts_in(entries), run.workers or 0
    step = estimate_of(rows, [length(row.sums, row.steps) for row in rows], cycle)
    host = {phase: mean_of(rows, column) for column, phase in enumerate(PHASES)}
    traced = [entry for entry in entries if isinstance(entry, Traced) and entry.kind == found.kind]
    traced = [entry for entry in traced if entry.busy is not None] or traced
    if traced and traced[0].busy is not None and not any(entry.launches for entry in traced):
        traced = []  # the program has a GPU, but its steps do not use it
        del facts["gpus"]
    device = _device(traced, mean_of(rows, journal.UPDATES)) if traced else None
    device = device and _within(device, host, step.mean)
    named = slow_lines.of_steady_step(rows, host["other"], step.mean, traced, bool(loaders))
    named = tuple(replace(n, time=min(n.time, host[n.phase])) if n.waits else n for n in named)
    phases, methods = _reconciled(host, rows, step.mean, bool(loaders))
    unseen = device is None and ("gpus" in facts or "accelerator" in facts)
    queued = max(0.0, step.mean - sum(host.values()))
    own = phases | {"other": max(0.0, phases["other"] - queued)}
    loads_beside = bool(workers) or "reads ahead" in facts
    verdict, gain = judge(step.mean, own, device, loads_beside, unseen)
    zipped = facts.get(f"{found.kind} zipped", 1)
    costs = stage_costs.of_a_step(
        [e for e in entries if isinstance(e, journal.Stages)], loaders, zipped
    )
    if costs:
        wait = phases["data"] if verdict == "data-bound" else 0.0
        methods |= _about_stages(costs, min(loaders.values()), wait, zipped)
    run = replace(
        run,
        step=step,
        phases=phases,
        verdict=verdict,
        gain=gain,
        device=device,
        samples=mean_of(rows, journal.SAMPLES) or None,
        apart={name: _apart(name, own) for name, own in found.apart.items()},
        lines=named,
        stages=costs.stages if costs else {},
        history=_history(rows),
        methods=dict(_methods(rows, cycle, traced, facts, unseen)) | methods,
    )
    more = list(diagnosis.about_lines(named, step.mean, phases["other"], run.idle))
    if costs and workers and (ran := mean_of(rows, journal.RAN)):
        seen = diagnosis.Contention(
            compute=sum(host.values()) - host["data"],
            ran=ran,
            queued=mean_of(rows, journal.QUEUED),
            workers=workers,
            worker_cores=costs.cpu / step.mean,
            threads=facts.get("threads"),
            cores=facts.get("cores", math.inf),
        )
        more += diagnosis.about_contention(seen)
    return replace(run, findings=(*run.findings, *more))


def _about_stages(
    costs: stage_costs.Costs, workers: int, wait: float, zipped: int
) -> Iterator[tuple[str, str]]:
    if zipped > 1:
        yield "zipped", f"a sample of the first loader includes its share of all {zipped}"
    explained = costs.pace(workers)
    if explained < (_EXPLAINED_BY_WORKERS if workers else _EXPLAINED) * wait:
        yield "stages", f"a batch's stages explain {duration(explained)} of the wait for data"


def _apart(name: str, rows: Sequence[Row]) -> Apart:
    if name == steady.TRACED:  # what lengthens them is truelap, and no line of the user's
        return Apart(count(rows), total_time(rows))
    return Apart(count(rows), total_time(rows), slow_lines.hottest(rows), steady.main_phase(rows))


def _reconciled(
    host: dict[str, float], rows: Sequence[Row], step: float, has_loader: bool
) -> tuple[dict[str, float], dict[str, str]]:
    """The phases, made to add up to the step, and what had to be done to them."""
    phases, notes = dict(host), {}
    moved = host["other"] * slow_lines.loading_share(slow_lines.sampled(rows), has_loader)
    phases["data"], phases["other"] = host["data"] + moved, host["other"] - moved
    if not has_loader:
        notes["data"] = (
            "no DataLoader was seen; this is the time sampled in the loop's `for`"
            if moved
            else "no DataLoader was seen, so any loading is in other"
        )
    ahead = step - (total := sum(host.values()))
    if ahead < 0:
        return {phase: time * step / total for phase, time in phases.items()}, notes
    phases["other"] += ahead
    if ahead > _RUNS_AHEAD * step:
        notes["other"] = (
            f"the host runs ahead of the GPU; other includes the {duration(ahead)} a step that it "
            "has to wait later"
        )
    return phases, notes


def _device(traced: Sequence[Traced], updating: float) -> Device:
    """A window need not hold steps with and without an update in their true proportion."""
    groups = [[entry for entry in traced if entry.updated == wanted] for wanted in (True, False)]
    weighted = [(groups[0], updating), (groups[1], 1 - updating)] if all(groups) else [(traced, 1)]

    def mean(figure: Any) -> float:
        return float(sum(weight * fmean(map(figure, group)) for group, weight in weighted))

    phases = {phase: mean(lambda e, i=i: e.device[i]) for i, phase in enumerate(PHASES)}
    if traced[0].busy is None:
        return Device(phases, None)
    return Device(
        phases,
        busy=mean(lambda entry: entry.busy),
        launches=mean(lambda entry: entry.launches),
        waits={phase: mean(lambda e, i=i: e.waits[i]) for i, phase in enumerate(PHASES)},
        exposed=mean(lambda entry: max(0.0, entry.exposed)),
    )


def _within(device: Device, host: dict[str, float], step: float) -> Device:
    """Waits, for the GPU or for other ranks, can be longer in traced steps than in steady ones."""
    excess = min(device.exposed, max(0.0, (device.busy or 0.0) - step))
    return replace(
        device,
        phases=device.phases | {"communication": max(0.0, device.phases["communication"] - excess)},
        busy=device.busy and device.busy - excess,
        exposed=device.exposed - excess,
        waits={phase: min(time, host[phase]) for phase, time in device.waits.items()},
    )


def _history(rows: Sequence[Row]) -> dict[str, tuple[float, ...]]:
    counts, size = [row.steps for row in rows], math.ceil(count(rows) / _HISTORY)
    return {
        phase: tuple(
            round(time, 7)
            for time in regrouped([row.sums[i] / row.steps for row in rows], counts, size)
        )
        for i, phase in enumerate(PHASES)
    }


def _methods(
    rows: Sequence[Row], cycle: int, traced: Sequence[Traced], facts: dict[str, Any], unseen: bool
) -> Iterator[tuple[str, str]]:
    text = f"means of {plural(count(rows), 'steady step')}"
    if not rows[0].first:
        text = "the first step alone, which includes start-up"
    elif rows[0].label == journal.CUT_SHORT:
        text = "the last step alone, up to its last PyTorch call"
    yield "step", text + (f", sampled in cycles of {cycle}" if cycle > 1 else "")
    if traced:
        how = "CUPTI" if traced[0].busy is not None else "events, gaps included,"
        yield "device", f"GPU time by {how} in {plural(len(traced), 'step')}"
    elif unseen:
        reason = "the run was too short" if "gpus" in facts else "only NVIDIA GPUs can be traced"
        yield "device", f"GPU time not measured: {reason}"
    if facts.get("over the limit") and rows[0].kind != journal.TRAINING:
        yield "steps", "--steps did not apply: with an optimizer or no model, it waits for training"
    if why := facts.get("still attached"):
        yield "launches", f"CUPTI stayed attached, which slows each launch a little ({why})"
    if "replays" in facts:
        yield "forward", "a CUDA graph's replay counts as forward, whatever it holds"
    if missing := [name.partition(":")[2] for name in facts if name.startswith("missing ")]:
        yield "hooks", f"this PyTorch lacks {', '.join(missing)}, whose time is in other"
