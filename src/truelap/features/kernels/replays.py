"""Which of a call's launches have their hardware counters read, in one further call."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from truelap.backends import pytorch
from truelap.backends.backend import Backend
from truelap.core.errors import Unavailable
from truelap.core.log import progress
from truelap.core.units import duration, percent
from truelap.features.kernels.rules import SHORTEST
from truelap.measure.workload import Workload
from truelap.trace.counters import REPLAYS, Counters, NthLaunch
from truelap.trace.model import Activity, Trace

_MOST_REPLAYED = 12  # launches; each costs a copy of the GPU's memory
_WORTH_A_REPLAY = 0.02  # share of the kernels' time in a launch and those like it
_ALIKE = 0.95  # of a launch's time; a shorter one on the same grid has other data
# A replay starts with other data in the caches, and its time includes the start of the kernel.
_SAME_TIME, _START = 1.2, 2e-6  # a factor, and seconds
_FOR_REPLAYS = 5.0  # budgets, or seconds if that is longer


@dataclass
class Replays:
    """Its fields are set when the block of `reading_counters` ends."""

    counters: dict[Activity, Counters] = field(default_factory=dict)
    note: str = ""  # what was read, or why nothing was and what would help


def replayed_call(workload: Workload, call: Trace, budget: float) -> Replays:
    """Call the workload once more, unless that is known to be of no use."""
    if refused := obstacle(call, budget):
        return refused
    progress("hardware counters")
    args = workload.prepare()
    with reading_counters(workload.backend, call, budget) as replays:
        workload.finish(workload.fn(*args), 0.0)
    return replays


def obstacle(call: Trace, budget: float) -> Replays | None:
    """The outcome, if it is known beforehand that no call needs to be made."""
    try:
        _chosen(call, budget)
    except Unavailable as error:
        return Replays(note=_not_read(error))
    return None


@contextmanager
def reading_counters(backend: Backend, call: Trace, budget: float) -> Iterator[Replays]:
    """The block is to do what `call` did, which has no `obstacle`. Its own errors pass."""
    replays, found = Replays(), dict[NthLaunch, Counters]()
    chosen, device = _chosen(call, budget), call.activities[0].device
    with ExitStack() as replaying:
        try:
            replaying.enter_context(backend.replaying(device, [*chosen], _seconds(budget), found))
        except Unavailable as error:
            replays.note = _not_read(error)
        yield replays
        try:
            replaying.close()
        except Unavailable as error:
            replays.note = _not_read(error)
    if not replays.note:
        replays.counters = _confirmed(chosen, found)
        replays.note = _what_was_read(call, replays.counters, bool(found))


def _seconds(budget: float) -> float:
    return _FOR_REPLAYS * max(1.0, budget)


def _chosen(call: Trace, budget: float) -> dict[NthLaunch, list[Activity]]:
    """Each launch to replay, with all that are like it. Raises Unavailable if there is none."""
    if os.environ.get("TRUELAP_COUNTERS", "0") in ("", "0"):
        remedy = "Set TRUELAP_COUNTERS=1 to try them, or use Nsight Compute."
        raise Unavailable("reading them is experimental", remedy)
    _require_independent_kernels(call)
    kernels = sorted((a for a in call.activities if a.blocks), key=attrgetter("launch", "start"))
    seen, nth = Counter[str](), {}
    for launch in kernels:
        nth[launch] = NthLaunch(launch.name, seen[launch.name])
        seen[launch.name] += 1
    least = _WORTH_A_REPLAY * _total(kernels)
    groups = [each for each in _alike(kernels) if _total(each) >= least]
    if not (groups := [each for each in groups if each[0].seconds >= SHORTEST]):
        raise Unavailable("no kernel is long enough for them to tell more", "")
    chosen, left = dict[NthLaunch, list[Activity]](), _seconds(budget)
    for group in sorted(groups, key=_total, reverse=True):
        if len(chosen) < _MOST_REPLAYED and REPLAYS * group[0].seconds <= left:
            chosen[nth[group[0]]], left = group, left - REPLAYS * group[0].seconds
    if not chosen:
        needed = REPLAYS * min(group[0].seconds for group in groups) / _FOR_REPLAYS
        remedy = f"Use a smaller size, or give bench a budget over {duration(needed)}."
        raise Unavailable("the replays would take long", remedy)
    return chosen


def _require_independent_kernels(call: Trace) -> None:
    """A replayed kernel runs alone and to its end, so one that waits for other work would hang."""
    _, ranks = pytorch.rank_and_size() or (0, 1)
    if ranks > 1 or any(activity.is_collective for activity in call.activities):
        reason = "a kernel may wait for another rank, which a replay would hang"
        raise Unavailable(reason, "Time the kernel in a single process.")
    if len({(activity.device, activity.stream) for activity in call.activities}) > 1:
        reason = "a kernel may wait for work on another stream, which a replay would hang"
        raise Unavailable(reason, "Time the kernel by itself.")


def _alike(kernels: Sequence[Activity]) -> list[list[Activity]]:
    """Groups of a kernel's launches with one grid and about one length, the longest first."""
    by_grid = defaultdict[tuple[str, int, int], list[list[Activity]]](list)
    for launch in sorted(kernels, key=attrgetter("seconds"), reverse=True):
        groups = by_grid[launch.name, launch.blocks, launch.threads]
        if not groups or launch.seconds < _ALIKE * groups[-1][0].seconds:
            groups.append([])
        groups[-1].append(launch)
    return [group for groups in by_grid.values() for group in groups]


def _confirmed(
    chosen: Mapping[NthLaunch, Sequence[Activity]], found: Mapping[NthLaunch, Counters]
) -> dict[Activity, Counters]:
    """Counters describe a timed launch only if its replay had the same blocks and length."""
    confirmed = dict[Activity, Counters]()
    for nth, counters in found.items():
        timed = chosen[nth][0]
        shorter, longer = sorted((timed.seconds, counters.seconds))
        if counters.blocks == timed.blocks and longer <= _SAME_TIME * shorter + _START:
            confirmed |= dict.fromkeys(chosen[nth], counters)
    return confirmed


def _what_was_read(call: Trace, counters: Mapping[Activity, Counters], replayed: bool) -> str:
    if counters:
        return f"read for {percent(_total([*counters]) / _total(call.activities))} of the time."
    if replayed:
        return "not used: the replays differ in length or grid from the timed launches."
    return "not read: no launch was replayed, as with a CUDA graph or a cooperative launch."


def _not_read(error: Unavailable) -> str:
    return f"not read: {error}. {error.remedy}".rstrip()


def _total(launches: Sequence[Activity]) -> float:
    return sum(launch.seconds for launch in launches)
