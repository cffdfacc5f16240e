"""Which of a program's processes are worth a result, and which of them are the ranks of a job."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from truelap.features.training.analysis import summarise
from truelap.features.training.result import Rank, Run
from truelap.system import rank_identity
from truelap.watching.journal import Entry, Fact, facts_in


def summarised(journals: Sequence[list[Entry]], name: str, ended: str | None) -> list[Run]:
    """At least one, given any journal."""
    found = [(summarise(entries, name, ended), entries) for entries in journals]
    found.sort(key=lambda pair: _weight(pair[0]), reverse=True)
    best = found[0][0]
    if best.rank:
        return _of_jobs([(run, run.rank, _started(entries)) for run, entries in found if run.rank])
    alike = defaultdict(list)
    for run, entries in found:
        if run is best or run.laps or (run.steps and run.unit == best.unit):
            alike[run.unit, frozenset(run.laps)].append((run, entries))
    pool = max(alike.values(), key=len)
    if len(pool) == 1 or not _ran_together([entries for _, entries in pool]):
        return [run for group in alike.values() for run, _ in group]
    # A pool's workers have no group, but they share out one job all the same.
    job, node = rank_identity.token(os.urandom(8).hex()), rank_identity.identity(0, 1).node
    members = [
        summarise(
            [*entries, Fact("rank", rank_identity.Identity(i, len(pool), job, node))], name, ended
        )
        for i, entries in enumerate(sorted((entries for _, entries in pool), key=_started))
    ]
    return [*members, *(run for group in alike.values() if group is not pool for run, _ in group)]


def _weight(run: Run) -> tuple[int, ...]:
    joined = bool(run.rank and run.rank.group_setup is not None)
    reaped = bool(run.rank and run.rank.status is not None)
    return (
        bool(run.updates),
        joined,
        run.steps,
        len(run.laps),
        run.rank.size if run.rank else 0,
        reaped,
    )


def _of_jobs(found: Sequence[tuple[Run, Rank, float]]) -> list[Run]:
    """The weightiest come first. A rank's children inherit its number, but join no group."""
    best = found[0][1]
    claims: defaultdict[tuple[str, int, int], list[tuple[Run, Rank, float]]] = defaultdict(list)
    for run, rank, started in found:
        key, joined = (rank.job, rank.size, rank.number), rank.group_setup is not None
        if joined or (key[:2] == (best.job, best.size) and not claims[key]):
            claims[key].append((run, rank, started))
    runs = []
    for key in sorted(claims, key=lambda key: (key[:2] != (best.job, best.size), key)):
        # A script can start one job after another, and torchrun can restart one.
        for turn, (run, rank, _) in enumerate(sorted(claims[key], key=lambda claim: claim[2])):
            runs.append(replace(run, rank=replace(rank, job=f"{rank.job}-{turn}")) if turn else run)
    return runs


def _started(entries: list[Entry]) -> float:
    return float(facts_in(entries).get("started at", 0))


def _ran_together(journals: Sequence[list[Entry]]) -> bool:
    facts = [facts_in(entries) for entries in journals]
    begins = [own.get("first step at") or own.get("first lap at", 0) for own in facts]
    return bool(max(begins) < min(own.get("ended at", math.inf) for own in facts))
