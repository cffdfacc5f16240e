"""Candidates in paired rounds: each takes a short turn, in an order drawn afresh for each round."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

from truelap.backends.cuda.tracer import Tracer
from truelap.measure.device_clock import trace_call
from truelap.measure.host_clock import BATCH_LENGTH, sample_pipelined, time_yardstick
from truelap.measure.workload import Workload, time_calls
from truelap.trace.model import Trace

_TURN, _MOST_TIMED = 1e-3, 5
_LEAD_IN_ON_GPU, _MOST_LEAD_IN, _TOO_SLOW_TO_NEED_ONE = 2, 8, 20e-3
_FEWEST_IN_BLOCK = 4


@dataclass(frozen=True)
class Entrant:
    name: str
    workload: Workload
    wall: float
    """About how long a call takes."""

    @property
    def lead_in(self) -> int:
        """Untimed calls, in which caches forget the last candidate. A CPU's take several."""
        if self.workload.cold or self.wall > _TOO_SLOW_TO_NEED_ONE:
            return 0
        most = (
            _LEAD_IN_ON_GPU
            if self.workload.backend.asynchronous or self.workload.team
            else _MOST_LEAD_IN
        )
        return min(most, math.ceil(_TURN / self.wall))

    @property
    def timed(self) -> int:
        return min(_MOST_TIMED, math.ceil(_TURN / self.wall))

    @property
    def batch(self) -> int:
        """Calls in one reading, for those too short for the clock."""
        return math.ceil(BATCH_LENGTH / self.wall) if self.workload.can_batch else 1


@dataclass(frozen=True)
class Turn:
    median: float
    mean: float
    yardstick: float = 0.0


Round = Mapping[str, Turn]
"""By candidate, in the order in which they ran."""
Rounds = Callable[[list[Entrant], Iterator[object]], list[Round]]
"""Runs a round for each item of the iterator."""

# Its own, since the program's generator is put back afterwards and would repeat its orders.
_shuffler = random.SystemRandom()


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a candidate's name into its exception, which keeps its type wherever that can be done."""
    try:
        yield
    except Exception as error:
        original, lead = error.args, f"candidate {name!r}"
        if len(original) <= 1 and all(isinstance(argument, str) for argument in original):
            error.args = (": ".join([lead, *original]),)
            if repr(name) in str(error):
                raise
            error.args = original
        raise RuntimeError(f"{lead}: {type(error).__name__}: {error}") from error


def rounds_of(
    take_turn: Callable[[Entrant], list[float]], entrants: list[Entrant], each: Iterator[object]
) -> list[Round]:
    rounds: list[Round] = []
    team = entrants[0].workload.team
    for _ in each:
        turns = {}
        for entrant in (team.shuffler if team else _shuffler).sample(entrants, len(entrants)):
            with naming(entrant.name):
                _lead_in(entrant)
                readings = take_turn(entrant)
            turns[entrant.name] = _turn(readings, time_yardstick(entrant.workload.backend.now))
        rounds.append(turns)
    return list(map(_slowest, zip(*team.gather(rounds), strict=True))) if team else rounds


def _slowest(ranks: Sequence[Round]) -> Round:
    return {name: max((own[name] for own in ranks), key=lambda t: t.median) for name in ranks[0]}


def on_host_clock(clock: str) -> Rounds:
    return partial(rounds_of, partial(_host_turn, clock))


def traced_rounds(entrants: list[Entrant], each: Iterator[object]) -> list[Round]:
    """All in one trace, whose records can be read only when it has ended."""

    def take_turn(tracer: Tracer, entrant: Entrant) -> list[float]:
        for _ in range(entrant.timed):
            trace_call(entrant.workload, tracer)
        return [0.0]

    with entrants[0].workload.backend.trace("work") as tracer:
        orders = rounds_of(partial(take_turn, tracer), entrants, each)
    calls, by_name = iter(tracer.calls), {entrant.name: entrant for entrant in entrants}

    def read(entrant: Entrant) -> Turn:
        return _turn([_busy(next(calls), entrant.workload.device) for _ in range(entrant.timed)])

    return [{name: read(by_name[name]) for name in order} for order in orders]


def _lead_in(entrant: Entrant) -> None:
    for _ in range(entrant.lead_in):
        time_calls(entrant.workload, entrant.batch)


def _host_turn(clock: str, entrant: Entrant) -> list[float]:
    workload, batch = entrant.workload, entrant.batch
    if clock == "pipelined" and (workload.asynchronous or workload.team) and workload.back_to_back:
        calls = max(_FEWEST_IN_BLOCK, math.ceil(_TURN / entrant.wall))
        return sample_pipelined(workload, [entrant.wall], calls, 0.0)
    readings = [time_calls(workload, batch)[clock != "host"] / batch for _ in range(entrant.timed)]
    return [fmean(readings)] if clock == "pipelined" else readings


def _turn(readings: list[float], yardstick: float = 0.0) -> Turn:
    return Turn(median(readings), fmean(readings), yardstick)


def _busy(call: Trace, named: str | None) -> float:
    """On the GPU named, or else on the busiest."""
    devices = [named] if named and ":" in named else {a.device for a in call.activities}
    return max(map(call.busy, devices), default=0.0)
