"""Which of a program's processes are worth a result, and which of them are the ranks of a job."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from truelap.features.training.analysis import summarise
from truelap.features.training.result import Rank, Run
from truelap.system import rank_identity
from truelap.system.rank_identity import Identity
from truelap.watching.journal import Journal, ProcessFacts


def summarised(journals: Sequence[Journal], name_of: Callable[[ProcessFacts], str]) -> list[Run]:
    """A result for each process that did work worth reporting, and at least one."""
    found = [(summarise(own, name_of(own.facts)), own) for own in journals]
    found.sort(key=lambda pair: _importance(pair[0]), reverse=True)
    best = found[0][0]
    if best.rank:
        return _of_jobs([(run, run.rank, own.facts.started_at) for run, own in found if run.rank])
    alike = defaultdict(list)
    for run, own in found:
        if run is best or run.laps or (run.steps and run.unit == best.unit):
            alike[run.unit, frozenset(run.laps)].append((run, own))
    pool = max(alike.values(), key=len)
    last_to_begin = max(own.facts.first_step_at or own.facts.first_lap_at for _, own in pool)
    if len(pool) == 1 or last_to_begin >= min(own.facts.ended_at for _, own in pool):
        return [run for group in alike.values() for run, _ in group]
    # The workers of a pool have no process group, but they share out one job all the same.
    job, node = rank_identity.token(os.urandom(8).hex()), rank_identity.identity(0, 1).node
    members = []
    for number, (run, own) in enumerate(sorted(pool, key=lambda pair: pair[1].facts.started_at)):
        facts = replace(own.facts, rank=Identity(number, len(pool), job, node))
        members.append(summarise(replace(own, facts=facts), run.name))
    return [*members, *(run for group in alike.values() if group is not pool for run, _ in group)]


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
