"""Which of a call's launches have their hardware counters read, in one further call."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from truelap.backends import pytorch
from truelap.backends.backend import Backend
from truelap.core.env_flags import is_switched_on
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
# A replay starts with an empty L2 cache, and its time includes the start of the kernel.
_SAME_TIME, _START = 1.2, 2e-6  # a factor, and seconds
_FOR_REPLAYS = 5.0  # budgets, or seconds if that is longer


@dataclass
class Replays:
    """The replays for one call. `reading_counters` sets `counters` and `note` when it ends."""

    call: Trace
    seconds: float  # that they may take
    chosen: dict[NthLaunch, list[Activity]]  # if it is empty, no further call needs to be made
    note: str  # what was read, or why nothing was and what would help
    counters: dict[Activity, Counters] = field(default_factory=dict)


def planned(call: Trace, budget: float) -> Replays:
    seconds = _FOR_REPLAYS * max(1.0, budget)
    try:
        chosen = _chosen(call, seconds)
    except Unavailable as error:
        return Replays(call, seconds, {}, _not_read(error))
    return Replays(call, seconds, chosen, "not read: the script ended too soon.")


def read_in_a_call(workload: Workload, replays: Replays) -> None:
    if replays.chosen:
        progress("hardware counters")
        args = workload.prepare()
        with reading_counters(workload.backend, replays):
            workload.finish(workload.fn(*args), 0.0)


@contextmanager
def reading_counters(backend: Backend, replays: Replays) -> Iterator[None]:
    """The block is to do what `replays.call` did. Its own errors pass."""
    found, refusal = dict[NthLaunch, Counters](), None
    device, chosen = replays.call.activities[0].device, list(replays.chosen)
    with ExitStack() as replaying:
        try:
            replaying.enter_context(backend.replaying(device, chosen, replays.seconds, found))
        except Unavailable as error:
            refusal = _not_read(error)
        yield
        try:
            replaying.close()
        except Unavailable as error:
            refusal = _not_read(error)
    replays.counters = {} if refusal else _confirmed(replays.chosen, found)
    replays.note = refusal or _what_was_read(replays.call, replays.counters, bool(found))


def _chosen(call: Trace, seconds: float) -> dict[NthLaunch, list[Activity]]:
    """Each launch to replay, with all that are like it. Raises Unavailable if there is none."""
    if is_switched_on("TRUELAP_NO_COUNTERS"):
        raise Unavailable("TRUELAP_NO_COUNTERS is set", "Unset it.")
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
    chosen, left = dict[NthLaunch, list[Activity]](), seconds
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
        return (
            "not used: the replays differ in length or grid from the timed launches. "
            'A replay finds the L2 cache empty, as bench does with cache="cold".'
        )
    return "not read: no launch was replayed, as with a CUDA graph or a cooperative launch."


def _not_read(error: Unavailable) -> str:
    return f"not read: {error}. {error.remedy}".rstrip()


def _total(launches: Sequence[Activity]) -> float:
    return sum(launch.seconds for launch in launches)
