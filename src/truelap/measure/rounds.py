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
from truelap.measure.host_clock import BATCH_LENGTH, sample_pipelined, time_reference_loop
from truelap.measure.workload import Workload, time_calls
from truelap.trace.model import Trace

_TURN = 1e-3  # seconds of calls to aim for; short turns let drift hit all candidates alike
_MOST_TIMED = 5  # calls in a turn: enough for its median to ignore a spike
_LEAD_IN_ON_GPU = 2  # the most untimed calls before a turn, to refill the caches
_LEAD_IN_ON_CPU = 8  # the same for CPU code, whose caches take more calls to refill
_TOO_SLOW_FOR_LEAD_IN = 20e-3  # seconds; in a longer call, refilling caches hardly counts
_FEWEST_IN_BLOCK = 4  # calls in a pipelined block, so that even slow calls overlap


@dataclass(frozen=True)
class Entrant:
    """A candidate, and how many calls make up one of its turns."""

    name: str
    workload: Workload
    wall: float  # about how many seconds a call takes

    @property
    def lead_in_calls(self) -> int:
        """How many untimed calls begin a turn, so that caches forget the previous candidate."""
        if self.workload.cold or self.wall > _TOO_SLOW_FOR_LEAD_IN:
            return 0
        like_gpu = self.workload.backend.asynchronous or self.workload.team
        return min(_LEAD_IN_ON_GPU if like_gpu else _LEAD_IN_ON_CPU, math.ceil(_TURN / self.wall))

    @property
    def timed_calls(self) -> int:
        return min(_MOST_TIMED, math.ceil(_TURN / self.wall))

    @property
    def batch(self) -> int:
        """Calls in one clock reading: more than one if a call is too short to time."""
        return math.ceil(BATCH_LENGTH / self.wall) if self.workload.can_batch else 1


@dataclass(frozen=True)
class Turn:
    median: float
    mean: float
    loop_time: float = 0.0  # the reference loop's time just after the turn


Round = Mapping[str, Turn]
"""Each candidate's turn, by name, in the order in which they ran."""
Rounds = Callable[[list[Entrant], Iterator[object]], list[Round]]
"""Runs a round for each item of the iterator."""

# Not the global generator: its state is restored afterwards, so it would repeat its orders.
_shuffler = random.SystemRandom()


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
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
            with naming_errors(entrant.name):
                for _ in range(entrant.lead_in_calls):
                    time_calls(entrant.workload, entrant.batch)
                readings = take_turn(entrant)
            turns[entrant.name] = _turn(readings, time_reference_loop(entrant.workload.backend.now))
        rounds.append(turns)
    return list(map(_slowest_turns, zip(*team.gather(rounds), strict=True))) if team else rounds


def _slowest_turns(ranks: Sequence[Round]) -> Round:
    return {name: max((own[name] for own in ranks), key=lambda t: t.median) for name in ranks[0]}


def traced_rounds(entrants: list[Entrant], each: Iterator[object]) -> list[Round]:
    """Rounds of device time. They share one trace, which can be read only when it has ended."""

    def take_turn(tracer: Tracer, entrant: Entrant) -> list[float]:
        for _ in range(entrant.timed_calls):
            trace_call(entrant.workload, tracer)
        return [0.0]

    with entrants[0].workload.backend.trace("work") as tracer:
        orders = rounds_of(partial(take_turn, tracer), entrants, each)
    calls, by_name = iter(tracer.calls), {entrant.name: entrant for entrant in entrants}

    def read(entrant: Entrant) -> Turn:
        device = entrant.workload.device
        return _turn([_busy(next(calls), device) for _ in range(entrant.timed_calls)])

    return [{name: read(by_name[name]) for name in order} for order in orders]


def host_turn(clock: str, entrant: Entrant) -> list[float]:
    """One turn's readings of wall, host or pipelined time."""
    workload, batch = entrant.workload, entrant.batch
    if clock == "pipelined" and (workload.asynchronous or workload.team) and workload.back_to_back:
        calls = max(_FEWEST_IN_BLOCK, math.ceil(_TURN / entrant.wall))
        return sample_pipelined(workload, [entrant.wall], calls, 0.0)
    end = 0 if clock == "host" else 1  # when the calls returned, or when their work was done
    readings = [time_calls(workload, batch)[end] / batch for _ in range(entrant.timed_calls)]
    return [fmean(readings)] if clock == "pipelined" else readings


def _turn(readings: list[float], loop_time: float = 0.0) -> Turn:
    return Turn(median(readings), fmean(readings), loop_time)


def _busy(call: Trace, named: str | None) -> float:
    """A call's device time on the GPU named, or else on the busiest."""
    devices = [named] if named and ":" in named else {a.device for a in call.activities}
    return max(map(call.busy, devices), default=0.0)
