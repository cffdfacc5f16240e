"""Findings about a job's ranks: which share hardware, and which failed."""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from truelap.features.training.result import Rank, Run
from truelap.results import findings
from truelap.results.findings import Finding

_Blame = tuple[tuple[int, ...], list[Finding]]  # the ranks at fault, and a finding if there are any
_ASKED_TO_END = (-signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)
_STALLED = 1.0  # seconds, or four heartbeats; a rank that stood still for less has not hung
_STALLED_STEPS = 5  # steps' lengths, likewise, for a job whose steps are long


def about_sharing(ranks: Sequence[Rank]) -> Iterator[Finding]:
    cards = Counter((rank.node, rank.card) for rank in ranks if rank.card)
    if (most := max(cards.values(), default=0)) > 1:
        yield findings.shared_device(rank_count=most)
    nodes = defaultdict(list)
    for rank in (rank for rank in ranks if rank.cores):
        nodes[rank.node].append(rank)
    for own in nodes.values():
        threads = sum(rank.threads or 1 for rank in own)
        quotas = (rank.cores for rank in own if rank.cores and rank.cores < len(rank.cpus))
        cores = min([len({cpu for rank in own for cpu in rank.cpus}) or own[0].cores or 1, *quotas])
        # Threads that a model on a GPU never uses take no core.
        needed = len(own) if all(rank.card for rank in own) else threads
        if len(own) > 1 and needed > cores:
            yield findings.shared_cores(rank_count=len(own), threads=threads, cores=cores)
            return


def about_causes(ranks: Sequence[tuple[Run, Rank]]) -> Iterator[Finding]:
    """Each named cause, from the first rank that has it. One such rank slows all the others."""
    for kind in findings.NAMED_CAUSES:
        for run, rank in ranks:
            if found := kind.among(run.findings):
                yield findings.within(found, f"On rank {rank.number}", rank=rank.number)
                break


def failure(ranks: Sequence[Rank], step: float, cut_short: bool) -> _Blame:
    """Which ranks died, hung or left early. A rank that times out was waiting for a hung one."""
    ended_badly = [rank for rank in ranks if rank.status or rank.lost_peer]
    died = [r for r in ended_badly if r.status not in _ASKED_TO_END and not r.lost_peer]
    hung = _hung(ranks, step) if ended_badly or cut_short else []
    # NCCL's watchdog aborts a rank that has waited too long, and a launcher kills one that hangs.
    hang_statuses = {-signal.SIGABRT, *(-9 for rank in died if rank in hung)}
    if hung and all(rank.status in hang_statuses for rank in died):
        progress = hung[0].progress
        assert progress
        return _failed(hung, "hung", stalled=progress.stalled, line=progress.line)
    if died:
        return _failed(died, "died", status=died[0].status or 1)
    left = [rank for rank in ranks if rank.status == 0 and not rank.lost_peer]
    if left and any(rank.lost_peer for rank in ranks):
        return _failed(left, "left")
    gone = [rank for rank in ranks if not rank.lost_peer]  # the others all lost their peer
    if len(gone) == 1 and any(rank.lost_peer == "closed" for rank in ranks):
        return _failed(gone, "died", status=gone[0].status or 0)
    return (), []


def _hung(ranks: Sequence[Rank], step: float) -> list[Rank]:
    """The ranks that are behind the rest, if all have stood still or a collective timed out."""
    least = max(_STALLED, _STALLED_STEPS * step)
    known = [(rank, rank.progress) for rank in ranks if rank.progress]
    timed_out = any(rank.lost_peer == "timeout" for rank in ranks)
    if not known or not (timed_out or all(progress.stalled >= least for _, progress in known)):
        return []
    positions = [(p.collectives, p.communicating or bool(rank.lost_peer)) for rank, p in known]
    behind = [r for (r, _), at in zip(known, positions, strict=True) if at == min(positions)]
    if len(behind) == len(known) > 1:
        return []
    return [rank for rank in behind if rank.status != 0]


def _failed(ranks: Sequence[Rank], how: str, **facts: Any) -> _Blame:
    numbers = [rank.number for rank in ranks]
    return tuple(numbers), [findings.rank_failed(ranks=numbers, how=how, **facts)]
