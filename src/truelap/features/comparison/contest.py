"""The rounds of a comparison: on which clocks, and for how long."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from truelap.core.errors import Unavailable
from truelap.core.log import Progress, log
from truelap.core.stats.sequential import fewest_samples
from truelap.core.units import duration
from truelap.features.comparison import analysis
from truelap.features.comparison.result import Candidate, Judgement
from truelap.features.timing.result import Timing
from truelap.measure.device_clock import sample_device
from truelap.measure.gpu_work import summarise
from truelap.measure.host_clock import matching_pace
from truelap.measure.rounds import Entrant, Round, Rounds, on_host_clock, rounds_of, traced_rounds
from truelap.measure.workload import Workload, turns
from truelap.results.verdicts import Speed

_ALPHA = 0.05  # for all candidates together
_OVERRUN = 3
_MOST_ROUNDS = 5000


def fewest_rounds(candidates: int) -> int:
    """That give an interval."""
    return fewest_samples(_ALPHA / (candidates - 1))


@dataclass
class Contest:
    timings: dict[str, Timing]
    workloads: dict[str, Workload]
    band: float
    progress: Progress
    rounds: dict[str, list[Round]] = field(default_factory=dict)
    stops: dict[str, str] = field(default_factory=dict)

    @property
    def _first(self) -> str:
        return next(iter(self.workloads))

    def run(self, clock: str, budget: float) -> None:
        """Device and wall time both get rounds, so that a disagreement is seen."""
        traced = all(t.kernels and analysis.has_device_time(t) for t in self.timings.values())
        if clock == "device" or (traced and not self.workloads[self._first].team):
            try:
                self._play("device", traced_rounds if traced else _gated, clock, budget)
            except Unavailable as error:
                log("the rounds cannot be timed on the GPU", error)
                self.rounds.pop("device", None)
                clock = "wall" if clock == "device" else clock
            finally:
                self.workloads[self._first].backend.detach()
        for each in dict.fromkeys([clock, "wall"] if "device" in self.rounds else [clock]):
            if each != "device":
                self._play(each, on_host_clock(each), clock, budget)

    def _play(self, clock: str, play: Rounds, judging: str, budget: float) -> None:
        self.progress(f"rounds of {clock} time")
        entrants = [
            Entrant(name, workload, max(self.timings[name].wall.median, 1e-8))
            for name, workload in self.workloads.items()
        ]
        backend, fewest = entrants[0].workload.backend, fewest_rounds(len(entrants))
        limit, most = (0.6 * budget, _MOST_ROUNDS) if clock == judging else (0.15 * budget, fewest)
        began, team = backend.now(), entrants[0].workload.team

        def elapsed() -> float:
            return team.most(backend.now() - began) if team else backend.now() - began

        rounds = self.rounds[clock] = play(entrants, iter([0]))
        needed = fewest * elapsed()
        if clock == judging and needed <= _OVERRUN * budget:  # with fewer there is no answer at all
            rounds += play(entrants, iter(range(fewest - 1)))
        while not (clear := self._is_clear(clock)) and len(rounds) < most:
            spent = elapsed()
            if spent * (1 + 1 / len(rounds)) > limit:
                break
            count = max(fewest - len(rounds), len(rounds) // 5)
            agreed = iter(range(max(1, min(count, int((limit / spent - 1) * len(rounds))))))
            rounds += play(entrants, agreed if team else turns(backend, count, limit - spent))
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

    def candidate(self, name: str, clock: str, differs: bool) -> Candidate:
        clocks = {each: self._judge(each, name) for each in self.rounds}
        if differs:  # a wrong answer is not a faster one
            clocks = {
                each: replace(j, verdict=Speed.INCONCLUSIVE) if j.verdict == Speed.FASTER else j
                for each, j in clocks.items()
            }
        effect = analysis.order_effect(self.rounds[clock], name, self._first)
        time, ratio, verdict = clocks[clock].time, clocks[clock].ratio, clocks[clock].verdict
        timing, pace = self.timings[name], None
        if timing.host_pace:
            own = [turn[name] for turn in self.rounds["wall" if clock == "device" else clock]]
            pace = matching_pace([turn.median for turn in own], [turn.yardstick for turn in own])
        return Candidate(time, ratio, verdict, name, clocks, effect, differs, timing, pace)


def _gated(entrants: list[Entrant], each: Iterator[object]) -> list[Round]:
    def take_turn(entrant: Entrant) -> list[float]:
        measured = sample_device(entrant.workload, entrant.timed, float("inf"), entrant.wall)
        busy, method = summarise(measured, 0.0).pick(entrant.workload.device)
        if busy is None:
            raise Unavailable(method)
        return busy

    return rounds_of(take_turn, entrants, each)
