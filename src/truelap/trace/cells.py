"""Giving a step's host and GPU time to the places in the program, and the operators, behind it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from truelap.trace.kernel_table import demangle, shorten
from truelap.trace.model import Activity, HostCall, OperatorCall, Shapes

# The parts of a step that are in no module.
LOSS, OPTIMIZER, DATA, COMMUNICATION = "loss", "optimizer", "data", "communication"
OUTSIDE = "outside modules"
PARTS = LOSS, OPTIMIZER, DATA, COMMUNICATION, OUTSIDE
UNKNOWN = "not attributed"
# Further phases of a step. In a trace without modules, the first two are parts too.
FORWARD, BACKWARD, OTHER = "forward", "backward", "other"
COMPILING = "compiling"  # a part and a phase, in a trace only
# What an operator's name is for host time outside any, and for a CUDA graph, which has none.
PYTHON, COMPILED, GRAPH = "Python and autograd", "compiled code", "CUDA graph"
_LONGEST_LAUNCH = 1e-4  # seconds; a longer launch or copy was waiting for the GPU
_NOT_OPERATORS = ("autograd::", "torch::", "profiler::")

Amounts = defaultdict[str, float]


def amounts() -> Amounts:
    return defaultdict(float)


class Origin(NamedTuple):
    """Where in the program some work comes from."""

    module: str | None = None
    part: str = OUTSIDE  # counts only without a module
    backward: bool = False
    line: str | None = None
    laps: tuple[str, ...] = ()
    compiled: bool = False


class Stretch(NamedTuple):
    """From `start` until the next stretch, the program was at `origin`; None if it was paused."""

    start: float
    origin: Origin | None
    overhead: float = 0.0  # what tracing added to it, in the units of `EventCosts`


class Cell(NamedTuple):
    origin: Origin
    operator: str
    shapes: Shapes = ()


@dataclass
class Spent:
    device: float = 0.0
    host: float = 0.0  # without `wait`
    wait: float = 0.0  # in which the host waited for the GPU
    idle: float = 0.0  # in which the GPU was idle while the host was here; known only from a file
    overhead: float = 0.0
    calls: float = 0
    kernels: Amounts = field(default_factory=amounts)  # seconds, by full name
    launches: Amounts = field(default_factory=amounts)
    work: list[Activity] = field(default_factory=list)  # for a single step only

    def add(self, other: "Spent", weight: float = 1.0) -> None:
        """Add all but its `work`."""
        self.device += weight * other.device
        self.host += weight * other.host
        self.wait += weight * other.wait
        self.idle += weight * other.idle
        self.overhead += weight * other.overhead
        self.calls += weight * other.calls
        for name, seconds in other.kernels.items():
            self.kernels[name] += weight * seconds
            self.launches[name] += weight * other.launches[name]


class EventCosts(NamedTuple):
    """What recording one event adds to the host's time, in any one unit."""

    operator: float
    between: float  # the part of an operator's cost that falls outside its range
    api_call: float


class Slice(NamedTuple):
    """From `start` until the next slice, host time belongs to `cell`."""

    start: float
    cell: Cell | None
    overhead: float
    begins_call: bool = False


def naming_compiled_code(cell: Cell) -> Cell:
    """Time outside any operator is not Python's where the code is compiled."""
    is_compiled = cell.origin.compiled and cell.operator == PYTHON
    return cell._replace(operator=COMPILED) if is_compiled else cell


def phase_of(origin: Origin) -> str:
    if origin.module is None and origin.part in (DATA, OPTIMIZER, COMMUNICATION, COMPILING):
        return origin.part
    if origin.backward:
        return BACKWARD
    if origin.module is not None or origin.part in (FORWARD, LOSS):
        return FORWARD
    return UNKNOWN if origin.part == UNKNOWN else OTHER


def is_operators_name(name: str) -> bool:
    """PyTorch's profilers also record autograd's nodes, and ranges of their own."""
    return "::" in name and not name.startswith(_NOT_OPERATORS)


def sliced(
    stretches: Sequence[Stretch],
    operators: Iterable[OperatorCall],
    is_composite: Callable[[str], bool],
    costs: EventCosts,
) -> list[Slice]:
    """Cut the stretches where operators begin and end. The last stretch only marks the end."""
    edges, slices, index = list(_operator_edges(operators, is_composite)), [], 0
    running: OperatorCall | None = None
    cell_of = cache(Cell)  # looking a cell up is quicker than making it
    for stretch, following in pairwise(stretches):
        origin, start, overhead, begins = stretch.origin, stretch.start, stretch.overhead, False
        while True:
            name, shapes = (running.name, running.shapes) if running else (PYTHON, ())
            slices.append(Slice(start, origin and cell_of(origin, name, shapes), overhead, begins))
            if index == len(edges) or edges[index][0] >= following.start:
                break
            at, running, count = edges[index]
            start, overhead, begins = (
                max(at, stretch.start),
                count * costs.operator or costs.between,
                count > 0,
            )
            index += 1
    return [*slices, Slice(stretches[-1].start, None, 0.0)]


def _operator_edges(
    operators: Iterable[OperatorCall], is_composite: Callable[[str], bool]
) -> Iterator[tuple[float, OperatorCall | None, int]]:
    """Each moment at which the running operator changes; if one begins, the ranges that it holds.

    `aten::linear` only calls `aten::addmm`, so the outermost operator that does work counts.
    """
    edges: list[tuple[float, OperatorCall | None, int]] = []
    stack: list[tuple[OperatorCall, int]] = []  # with the index of its edge

    def close_until(moment: float) -> None:
        while stack and stack[-1][0].end <= moment:
            ended, _ = stack.pop()
            edges.append((max(ended.end, edges[-1][0]), stack[-1][0] if stack else None, 0))

    for call in sorted(operators, key=lambda call: call.start):
        close_until(call.start)
        if stack and not is_composite(stack[-1][0].name):
            at, outer, count = edges[stack[-1][1]]
            edges[stack[-1][1]] = at, outer, count + 1
        else:
            stack.append((call, len(edges)))
            edges.append((call.start, call, 1))
    close_until(float("inf"))
    return iter(edges)


def tallied(
    slices: Sequence[Slice],
    work: Sequence[Activity],
    api_calls: Sequence[HostCall],
    costs: EventCosts,
    shares: Sequence[float] | None = None,
) -> dict[Cell, Spent]:
    """Each cell's times. GPU work belongs to the slice in which the host launched it.

    If other work ran beside `work`, `shares` has the `busy_shares` that are left for this.
    """
    tallies = defaultdict[Cell, Spent](Spent)
    for piece, following in pairwise(slices):
        if piece.cell:
            tally = tallies[piece.cell]
            tally.host += max(0.0, following.start - piece.start)  # threads can swap by a hair
            tally.overhead += piece.overhead
            tally.calls += piece.begins_call
    starts = [piece.start for piece in slices]
    launching = {activity.launch for activity in work}
    by_launch: dict[int, tuple[HostCall, Cell | None]] = {}
    waited_until: dict[int, float] = {}  # by thread; a runtime call holds the driver's
    for call in sorted(api_calls, key=lambda call: (call.start, -call.end)):
        _, start, end, number, thread = call
        # The middle of a call is the safest from a small offset between the clocks.
        after = bisect_right(starts, (start + end) / 2)
        by_launch[number] = call, (cell := slices[after - 1].cell if after else None)
        if cell and start >= waited_until.get(thread, 0):
            waited_until[thread], tally = end, tallies[cell]
            tally.overhead += costs.api_call
            if wait := _wait_in(call, number in launching):
                wait = max(0.0, min(wait, tally.host))
                tally.wait, tally.host = tally.wait + wait, tally.host - wait
    shares = shares_of_busy_time(work) if shares is None else shares
    for activity, seconds in zip(work, shares, strict=True):
        launch, cell = by_launch.get(activity.launch, (None, None))
        name = demangle(activity.name)
        if not (launch and cell):
            cell = Cell(Origin(part=UNKNOWN), shorten(name))
        elif activity.is_collective:  # DDP launches it from whichever layer fills a bucket
            cell = Cell(Origin(None, COMMUNICATION, cell.origin.backward), shorten(name))
            tallies[cell].calls += 1
        elif "GraphLaunch" in launch.name:
            cell = Cell(cell.origin, GRAPH)
        elif cell.operator == PYTHON:  # launched by Triton, or by a library of the user's
            cell = Cell(cell.origin, shorten(name))
            tallies[cell].calls += 1
        tally = tallies[cell]
        tally.device += seconds
        tally.kernels[name] += seconds
        tally.launches[name] += 1
        tally.work.append(activity)
    return tallies


def _wait_in(call: HostCall, launches: bool) -> float:
    length = call.end - call.start
    if "Synchronize" in call.name:
        return length
    return length - _LONGEST_LAUNCH / 10 if launches and length > _LONGEST_LAUNCH else 0.0


def shares_of_busy_time(work: Sequence[Activity]) -> list[float]:
    columns = zip(*((a.start, a.end, a.device, a.is_collective) for a in work), strict=True)
    return busy_shares(*columns).tolist() if work else []


def busy_shares(starts: Any, ends: Any, gpus: Any, is_collective: Any) -> Any:
    """Each activity's seconds. Those that overlap on a GPU share that time, so it counts once.

    A collective gets only the time in which nothing else runs, since the rest costs nothing.
    """
    import numpy as np

    edges, gpus, is_collective = (
        np.array((starts, ends)),
        np.asarray(gpus),
        np.asarray(is_collective),
    )
    shares = np.zeros(len(gpus))
    for gpu in np.unique(gpus):
        moments = np.unique(edges[:, gpus == gpu])
        free = np.diff(moments)
        for own in (gpus == gpu) & ~is_collective, (gpus == gpu) & is_collective:
            first, last = np.searchsorted(moments, edges[:, own])
            begun, ended = (np.bincount(at, minlength=len(moments)) for at in (first, last))
            running = np.cumsum(begun - ended)[:-1]
            earned = np.append(0.0, np.cumsum(free / np.maximum(1, running)))
            shares[own], free = earned[last] - earned[first], free * (running == 0)
    return np.minimum(shares, edges[1] - edges[0])  # the sums above are rounded
