"""The findings about a job's ranks, each with its evidence."""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from truelap.core.units import duration, number, percent, plural
from truelap.features.timing.diagnosis import about_shared_device
from truelap.features.training.result import Rank
from truelap.results.base import Finding
from truelap.system.foreground import describe

NOT_SCALING = ("shared-device", "shared-cores")
_ASKED_TO_END = (-signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGINT)
_STALLED, _STALLED_STEPS = 1.0, 5
_MOST_RUNS = 12


def listed(ranks: Sequence[int]) -> str:
    """As in `ranks 0-3, 7`."""
    groups = groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in group] for _, group in groups]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = sum(map(len, runs[_MOST_RUNS:]))
    text = ", ".join(words[:_MOST_RUNS]) + (f" and {more:,} more" if more else "")
    return f"rank{'s' * (len(ranks) != 1)} {text}"


def about_missing(missing: Sequence[int], size: int) -> Iterator[Finding]:
    if missing:
        yield Finding(
            "missing-ranks",
            f"Of {plural(size, 'rank')}, nothing came from {listed(missing)}.",
            "Give `truelap report` the files of all nodes. The figures cover the other ranks.",
        )


def about_sharing(ranks: Sequence[Rank]) -> Iterator[Finding]:
    cards = Counter((rank.node, rank.card) for rank in ranks if rank.card)
    if (most := max(cards.values(), default=0)) > 1:
        yield about_shared_device(
            f"{most} ranks share one GPU, so they take turns on it.",
            "These figures show that the job runs, and not how it scales. Give each rank a GPU.",
        )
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
            yield Finding(
                "shared-cores",
                f"{plural(len(own), 'rank')} with {plural(threads, 'thread')} in all share "
                f"{number(cores)} usable cores.",
                "These figures show that the job runs, and not how it scales. Use fewer ranks or "
                "threads on a node.",
            )
            return


def about_straggler(
    rank: int, phase: str | None, line: str | None, excess: float, step: float
) -> Finding:
    share = percent(min(1, excess / step))
    cost = f"works {duration(excess)} a step longer than the others ({share} of the step)"
    return _straggler(rank, cost, phase, line)


def about_duties(rank: int, apart: str | None, line: str | None, share: float) -> Finding:
    cost = f"keeps up in steady steps, but holds the others up for {share:.0%} of the run"
    return _straggler(rank, cost, apart, line)


def _straggler(rank: int, cost: str, part: str | None, line: str | None) -> Finding:
    where = (f", most of it in {part}" if part else "") + (f" ({line})" if line else "")
    return Finding(
        "straggler",
        f"Rank {rank} {cost}{where}.",
        "The others wait for it, so look at this rank's data, device and extra duties first.",
    )


def about_paces(quickest: float, slowest: float) -> Finding:
    return Finding(
        "ranks-disagree",
        f"Ranks that communicate keep one pace, but these take from {duration(quickest)} to "
        f"{duration(slowest)} a step, so no straggler is sought.",
        "Check that all files are from the same run, and that all ranks run the same loop.",
    )


def failure(
    ranks: Sequence[Rank], step: float, cut_short: bool
) -> tuple[tuple[int, ...], list[Finding]]:
    """The ranks at fault. A timeout is raised by a rank that waited, not by one that hung."""
    ended_badly = [rank for rank in ranks if rank.status or rank.lost_peer]
    died = [r for r in ended_badly if r.status not in _ASKED_TO_END and not r.lost_peer]
    hung = _hung(ranks, step) if ended_badly or cut_short else []
    # NCCL's watchdog aborts a rank that has waited too long, and a launcher kills one that hangs.
    outcome = {-signal.SIGABRT, *(-9 for rank in died if rank in hung)}
    if hung and all(rank.status in outcome for rank in died):
        progress = hung[0].progress
        assert progress
        at = f", at {progress.line}" if progress.line else ""
        cause = f"hung{at}: no progress for {duration(progress.stalled)}, while the rest waited"
        return _failed(hung, cause)
    if died:
        return _failed(died, f"died, {describe(died[0].status or 1)}")
    left = [rank for rank in ranks if rank.status == 0 and not rank.lost_peer]
    if left and any(rank.lost_peer for rank in ranks):
        return _failed(left, "ended while others were still communicating")
    gone = [rank for rank in ranks if not rank.lost_peer]
    if len(gone) == 1 and any(rank.lost_peer == "closed" for rank in ranks):
        return _failed(gone, f"died{', ' + how if (how := describe(gone[0].status or 0)) else ''}")
    return (), []


def _hung(ranks: Sequence[Rank], step: float) -> list[Rank]:
    """Those that are behind the rest, if all have stood still."""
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


def _failed(ranks: Sequence[Rank], cause: str) -> tuple[tuple[int, ...], list[Finding]]:
    numbers = tuple(rank.number for rank in ranks)
    finding = Finding(
        "rank-failed",
        f"{listed(numbers).capitalize()} {cause}.",
        "Look at that rank's output first: any errors of other ranks follow from it.",
    )
    return numbers, [finding]
