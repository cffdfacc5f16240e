"""Which of a program's processes are worth a result, and which of them are the ranks of a job."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from truelap.features.training.analysis import summarise
from truelap.features.training.result import Rank, Run
from truelap.watching.journal import Journal, ProcessFacts


def summarised(journals: Sequence[Journal], name_of: Callable[[ProcessFacts], str]) -> list[Run]:
    """A result for each process that did work worth reporting, and at least one."""
    found = [(summarise(own, name_of(own.facts)), own) for own in journals]
    found.sort(key=lambda pair: _importance(pair[0]), reverse=True)
    best = found[0][0]
    if best.rank:
        return _of_jobs([(run, run.rank, own.facts.started_at) for run, own in found if run.rank])
    # Processes without a process group do not wait for each other, so each is a run of its own.
    kept = [
        p for p in found if p[0] is best or p[0].laps or (p[0].steps and p[0].unit == best.unit)
    ]
    if len({run.name for run, _ in kept}) == len(kept):
        return [run for run, _ in kept]
    kept.sort(key=lambda pair: pair[1].facts.started_at)
    return [replace(run, name=f"{run.name}, process {n}") for n, (run, _) in enumerate(kept, 1)]


def _importance(run: Run) -> tuple[int, ...]:
    joined = bool(run.rank and run.rank.group_setup is not None)
    has_status = bool(run.rank and run.rank.status is not None)
    ranks = run.rank.size if run.rank else 0
    return bool(run.updates), joined, run.steps, len(run.laps), ranks, has_status


def _of_jobs(found: Sequence[tuple[Run, Rank, float]]) -> list[Run]:
    """One run for each rank, the main job's first. `found` is in order of importance."""
    best = found[0][1]
    claims: defaultdict[tuple[str, int, int], list[tuple[Run, Rank, float]]] = defaultdict(list)
    for run, rank, started in found:
        key, joined = (rank.job, rank.size, rank.number), rank.group_setup is not None
        # A rank's child processes inherit its number, but join no group.
        if joined or (key[:2] == (best.job, best.size) and not claims[key]):
            claims[key].append((run, rank, started))
    runs = []
    for key in sorted(claims, key=lambda key: (key[:2] != (best.job, best.size), key)):
        # A script can start one job after another, and torchrun can restart one.
        for turn, (run, rank, _) in enumerate(sorted(claims[key], key=lambda claim: claim[2])):
            runs.append(replace(run, rank=replace(rank, job=f"{rank.job}-{turn}")) if turn else run)
    return runs
