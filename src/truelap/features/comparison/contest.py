"""The rounds of a comparison: on which clocks, and for how long."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from truelap.core.errors import Unavailable
from truelap.core.log import log, progress
from truelap.core.stats.sequential import fewest_samples
from truelap.core.units import duration
from truelap.features.comparison import analysis
from truelap.features.comparison.result import Candidate, Judgement
from truelap.features.timing.result import Timing
from truelap.measure.device_clock import sample_device
from truelap.measure.gpu_work import summarise
from truelap.measure.host_clock import host_pace_at_median
from truelap.measure.rounds import Entrant, Round, Rounds, host_turn, rounds_of, traced_rounds
from truelap.measure.workload import Workload, turns
from truelap.results.verdicts import Speed

_ALPHA = 0.05  # the chance of a wrong verdict, for all candidates together
_OVERRUN = 3  # times the budget that the fewest rounds may take: without them there is no verdict
_MOST_ROUNDS = 5000  # beyond this, more rounds hardly narrow the interval


def fewest_rounds(candidates: int) -> int:
    """The fewest paired rounds that give a confidence interval."""
    return fewest_samples(_ALPHA / (candidates - 1))


@dataclass
class Contest:
    """Runs the paired rounds of one comparison, and judges each candidate by them."""

    timings: dict[str, Timing]
    workloads: dict[str, Workload]
    band: float
    rounds: dict[str, list[Round]] = field(default_factory=dict)  # by clock
    stops: dict[str, str] = field(default_factory=dict)  # why each clock's rounds ended

    @property
    def _first(self) -> str:
        return next(iter(self.workloads))

    def run(self, clock: str, budget: float) -> None:
        """Run rounds on `clock`. On a GPU both device and wall time get some, to see a conflict."""
        traced = all(t.kernels and analysis.has_device_time(t) for t in self.timings.values())
        if clock == "device" or (traced and not self.workloads[self._first].team):
            try:
                self._run_on("device", traced_rounds if traced else _gated_rounds, clock, budget)
            except Unavailable as error:
                log("the rounds cannot be timed on the GPU", error)
                self.rounds.pop("device", None)
                clock = "wall" if clock == "device" else clock
            finally:
                self.workloads[self._first].backend.detach()
        for each in dict.fromkeys([clock, "wall"] if "device" in self.rounds else [clock]):
            if each != "device":
                self._run_on(each, partial(rounds_of, partial(host_turn, each)), clock, budget)

    def _run_on(self, clock: str, run_rounds: Rounds, judging: str, budget: float) -> None:
        progress(f"rounds of {clock} time")
        entrants = [
            Entrant(name, workload, max(self.timings[name].wall.median, 1e-8))
            for name, workload in self.workloads.items()
        ]
        backend, fewest = entrants[0].workload.backend, fewest_rounds(len(entrants))
        limit, most = (0.6 * budget, _MOST_ROUNDS) if clock == judging else (0.15 * budget, fewest)
        began, team = backend.now(), entrants[0].workload.team

        def elapsed() -> float:
            return team.most(backend.now() - began) if team else backend.now() - began

        rounds = self.rounds[clock] = run_rounds(entrants, iter([0]))
        needed = fewest * elapsed()
        if clock == judging and needed <= _OVERRUN * budget:
            rounds += run_rounds(entrants, iter(range(fewest - 1)))
        while not (clear := self._is_clear(clock)) and len(rounds) < most:
            spent = elapsed()
            if spent * (1 + 1 / len(rounds)) > limit:
                break
            count = max(fewest - len(rounds), len(rounds) // 5)
            # Ranks must all run the same number of rounds, so none may go by its own clock.
            agreed = iter(range(max(1, min(count, int((limit / spent - 1) * len(rounds))))))
            rounds += run_rounds(entrants, agreed if team else turns(backend, count, limit - spent))
        self.stops[clock] = "every verdict was clear" if clear else "the budget ran out"
        if len(rounds) < fewest:
            self.stops[clock] += f": an interval needs {fewest} rounds, or {duration(needed)}"
        elif len(rounds) >= most and not clear:
            self.stops[clock] = "more rounds would hardly help"

    def _judge(self, clock: str, name: str) -> Judgement:
        alpha = _ALPHA / (len(self.workloads) - 1)
        return analysis.judge(self.rounds[clock], name, self._first, self.band, alpha)

    def _is_clear(self, clock: str) -> bool:
        _, *others = self.workloads
        return all(self._judge(clock, name).verdict != Speed.INCONCLUSIVE for name in others)

    def call_times(self) -> dict[str, float]:
        """The seconds that a whole call of each candidate took."""
        if "wall" not in self.rounds:
            return {name: timing.wall.median for name, timing in self.timings.items()}
        return {name: self._judge("wall", name).time.median for name in self.workloads}

    def candidate(self, name: str, clock: str) -> Candidate:
        clocks = {each: self._judge(each, name) for each in self.rounds}
        effect = analysis.order_effect(self.rounds[clock], name, self._first)
        time, ratio, verdict = clocks[clock].time, clocks[clock].ratio, clocks[clock].verdict
        timing, host_pace = self.timings[name], None
        if timing.host_pace:
            own = [turn[name] for turn in self.rounds["wall" if clock == "device" else clock]]
            host_pace = host_pace_at_median([t.median for t in own], [t.loop_time for t in own])
        return Candidate(time, ratio, verdict, name, clocks, effect, False, timing, host_pace)


def _gated_rounds(entrants: list[Entrant], each: Iterator[object]) -> list[Round]:
    def take_turn(entrant: Entrant) -> list[float]:
        measured = sample_device(entrant.workload, entrant.timed_calls, float("inf"), entrant.wall)
        busy, method = summarise(measured, 0.0).pick(entrant.workload.device)
        if busy is None:
            raise Unavailable(method)
        return busy

    return rounds_of(take_turn, entrants, each)
