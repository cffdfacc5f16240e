"""Which of a program's processes are worth a result, and which of them are the ranks of a job."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence

from truelap.analysis.run import facts_in, summarise
from truelap.results.run import Run
from truelap.system import ranks
from truelap.watching.journal import Entry, Fact


def summarised(journals: Sequence[list[Entry]], name: str, ended: str | None) -> list[Run]:
    """At least one, given any journal."""
    found = [(summarise(entries, name, ended), entries) for entries in journals]
    found.sort(key=lambda pair: _weight(pair[0]), reverse=True)
    best = found[0][0]
    if best.rank:
        return _of_the_job([run for run, _ in found], best.rank.job, best.rank.size)
    alike = defaultdict(list)
    for run, entries in found:
        if run is best or run.laps or (run.steps and run.unit == best.unit):
            alike[run.unit, frozenset(run.laps)].append((run, entries))
    pool = max(alike.values(), key=len)
    if len(pool) == 1 or not _ran_together([entries for _, entries in pool]):
        return [run for group in alike.values() for run, _ in group]
    # A pool's workers have no group, but they share out one job all the same.
    job, node = ranks.token(os.urandom(8).hex()), ranks.identity(0, 1).node
    members = [
        summarise([*entries, Fact("rank", ranks.Identity(i, len(pool), job, node))], name, ended)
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


def _of_the_job(runs: Sequence[Run], job: str, size: int) -> list[Run]:
    """A rank's own children inherit its number, so the weightiest of each number is the rank."""
    by_number: dict[int, Run] = {}
    for run in runs:
        if run.rank and (run.rank.job, run.rank.size) == (job, size):
            by_number.setdefault(run.rank.number, run)
    return [by_number[number] for number in sorted(by_number)]


def _started(entries: list[Entry]) -> float:
    return float(facts_in(entries).get("started at", 0))


def _ran_together(journals: Sequence[list[Entry]]) -> bool:
    facts = [facts_in(entries) for entries in journals]
    begins = [own.get("first step at") or own.get("first lap at", 0) for own in facts]
    return bool(max(begins) < min(own.get("ended at", math.inf) for own in facts))
