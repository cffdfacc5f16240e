"""`compare`: is another version really faster, and does it return the same?"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from truelap.analysis import comparison
from truelap.analysis.work import summarise
from truelap.backends import devices
from truelap.backends.base import Unavailable
from truelap.experiments.bench import benched
from truelap.experiments.options import Options, require_amount, require_clock, require_share
from truelap.experiments.outputs_check import Checked, check_outputs
from truelap.measure.arrays import arrays_in, bytes_of
from truelap.measure.callables import name_of, require_plain_callable
from truelap.measure.device import sample_device
from truelap.measure.inputs import NamedInputs
from truelap.measure.job import Job, Setup, turns
from truelap.measure.passes import Progress, silent
from truelap.measure.randomness import random_state_kept
from truelap.measure.rounds import (
    Entrant,
    Round,
    Rounds,
    naming,
    on_host_clock,
    rounds_of,
    traced_rounds,
)
from truelap.results.base import Finding
from truelap.results.comparison import Candidate, Comparison
from truelap.results.timing import Timing
from truelap.results.units import duration
from truelap.stats.sequential import fewest_samples

DEFAULT_BUDGET = 5.0
_ALPHA = 0.05
_LONGEST_PILOT, _OVERRUN = 0.15, 3
_MOST_ROUNDS = 5000
_WORTH_PLACING = 1 << 16
# Pairing copes with drift, and the short `bench` of each candidate decides nothing.
_OF_THE_PILOT_ONLY = ("not-steady", "few-samples")
_ABOUT_THE_MACHINE = ("throttled", "shared-device", "tracing-unavailable")

Callables = Mapping[str, Callable[..., object]]


@dataclass(frozen=True)
class Rules:
    band: float = 0.01
    check: bool = True
    clock: str | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        require_share("band", self.band)
        require_clock(self.clock)
        if self.tolerance is not None:
            require_amount("tolerance", self.tolerance, "relative error")


def compare(
    candidates: Callables | Sequence[Callable[..., object]],
    /,
    *args: Any,
    band: float = 0.01,
    check: bool = True,
    clock: str | None = None,
    tolerance: float | None = None,
    setup: Setup | None = None,
    budget: float = DEFAULT_BUDGET,
    **options: Any,
) -> Comparison:
    """Time each candidate on the same `args`, in paired rounds, against the first.

    Args:
        candidates: Callables by name, or a list of callables with different names.
        band: Differences within this share of the time count as equivalent.
        check: Whether to compare what the candidates return.
        clock: "wall", "host", "pipelined" or "device". By default it is device time if the GPU
            sets every candidate's pace, and else wall time.
        tolerance: The mean relative error allowed between outputs; by default, their dtype's.
        budget: About the most seconds to spend. The rounds stop once all verdicts are clear.

    `setup` and further options are those of `bench`.
    """
    rules = Rules(band, check, clock, tolerance)
    return run(by_name(candidates), args, setup, Options(budget=budget, **options), rules)


def by_name(candidates: Any) -> Callables:
    if isinstance(candidates, (list, tuple)):
        return named([name_of(fn) for fn in candidates], candidates, "a dict such as {'old': f}")
    if not isinstance(candidates, Mapping):
        kind = type(candidates).__name__
        raise TypeError(f"candidates must be a dict such as {{'old': f, 'new': g}}, not {kind}")
    return named([str(name) for name in candidates], list(candidates.values()), "other keys")


def named(names: Sequence[str], callables: Sequence[Any], remedy: str) -> Callables:
    for name, fn in zip(names, callables, strict=True):
        require_plain_callable(fn, f"candidate {name!r}")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two candidates are named {twice[0]!r}; tell them apart with {remedy}")
    return dict(zip(names, callables, strict=True))


def run(
    candidates: Callables,
    args: tuple[Any, ...],
    setup: Setup | None,
    options: Options,
    rules: Rules,
    progress: Progress = silent,
    inputs: NamedInputs | None = None,
) -> Comparison:
    if len(candidates) < 2:
        raise ValueError(
            f"a comparison needs at least two candidates, not {len(candidates)}; bench times one"
        )
    device = devices.resolve(options.device)
    with random_state_kept(), devices.made_current(device), ExitStack() as cleanup:
        timings, jobs = {}, {}
        for name, fn in candidates.items():
            progress(f"warming up {name}")
            pilot = _pilot_options(options, name, len(candidates))
            with naming(name), benched(fn, args, setup, pilot, silent, inputs) as warm:
                timings[name], jobs[name] = warm
            cleanup.callback(jobs[name].backend.close)
        clock, why = _choose_clock(timings, rules.clock)
        progress("checking outputs")
        checked = Checked("not checked")
        if rules.check:
            checked = check_outputs(jobs, timings, rules.tolerance)
        contest = _Contest(timings, jobs, float(rules.band), progress)
        contest.run(clock, float(options.budget))
        if clock not in contest.rounds:
            clock, why = "wall", "the rounds could not be traced"

    entries = [contest.candidate(name, clock, name in checked.differing) for name in candidates]
    return Comparison(
        name=" vs ".join(candidates) if options.name is None else options.name,
        candidates=tuple(entries),
        clock=clock,
        band=float(rules.band),
        methods={"clock": why, "stop": contest.stops[clock], "outputs": checked.method},
        findings=(*checked.differing.values(), *_findings(entries, jobs, contest.rounds[clock])),
        environment=timings[entries[-1].name].environment,
    )


def _pilot_options(options: Options, name: str, candidates: int) -> Options:
    longest = 1.0 if options.threads > 1 else _LONGEST_PILOT
    return replace(options, name=name, budget=min(longest, options.budget / 4 / candidates))


def _choose_clock(timings: dict[str, Timing], asked: str | None) -> tuple[str, str]:
    for name, timing in timings.items():
        if asked == "device" and not comparison.has_device_time(timing):
            reason = "most calls do no GPU work" if timing.device else timing.methods["device"]
            raise ValueError(f"clock='device' cannot judge {name!r}: {reason}")
    return (asked, "as asked") if asked else comparison.usual_clock(list(timings.values()))


@dataclass
class _Contest:
    timings: dict[str, Timing]
    jobs: dict[str, Job]
    band: float
    progress: Progress
    rounds: dict[str, list[Round]] = field(default_factory=dict)
    stops: dict[str, str] = field(default_factory=dict)

    @property
    def _first(self) -> str:
        return next(iter(self.jobs))

    @property
    def _alpha(self) -> float:
        return _ALPHA / (len(self.jobs) - 1)

    def run(self, clock: str, budget: float) -> None:
        """Device and wall time both get rounds, so that a disagreement is seen."""
        traced = all(t.kernels and comparison.has_device_time(t) for t in self.timings.values())
        if clock == "device" or traced:
            try:
                self._play("device", traced_rounds if traced else _gated, clock, budget)
            except Unavailable:
                self.rounds.pop("device", None)
                clock = "wall" if clock == "device" else clock
            finally:
                self.jobs[self._first].backend.detach()
        for each in dict.fromkeys([clock, "wall"] if "device" in self.rounds else [clock]):
            if each != "device":
                self._play(each, on_host_clock(each), clock, budget)

    def _play(self, clock: str, play: Rounds, judging: str, budget: float) -> None:
        self.progress(f"rounds of {clock} time")
        entrants = [
            Entrant(name, job, max(self.timings[name].wall.median, 1e-8))
            for name, job in self.jobs.items()
        ]
        backend, fewest = entrants[0].job.backend, fewest_samples(self._alpha)
        limit, most = (0.6 * budget, _MOST_ROUNDS) if clock == judging else (0.15 * budget, fewest)
        began = backend.now()
        rounds = self.rounds[clock] = play(entrants, iter([0]))
        needed = fewest * (backend.now() - began)
        if clock == judging and needed <= _OVERRUN * budget:  # with fewer there is no answer at all
            rounds += play(entrants, iter(range(fewest - 1)))
        while not (clear := self._is_clear(clock)) and len(rounds) < most:
            spent = backend.now() - began
            if spent * (1 + 1 / len(rounds)) > limit:
                break
            count = max(fewest - len(rounds), len(rounds) // 5)
            rounds += play(entrants, turns(backend, count, limit - spent))
        self.stops[clock] = "every verdict was clear" if clear else "the budget ran out"
        if len(rounds) < fewest:
            self.stops[clock] += f": an interval needs {fewest} rounds, or {duration(needed)}"
        elif len(rounds) >= most and not clear:
            self.stops[clock] = "more rounds would hardly help"

    def _judge(self, clock: str, name: str) -> Any:
        return comparison.judge(self.rounds[clock], name, self._first, self.band, self._alpha)

    def _is_clear(self, clock: str) -> bool:
        return all(self._judge(clock, name).verdict != "inconclusive" for name in self.jobs)

    def candidate(self, name: str, clock: str, differs: bool) -> Candidate:
        clocks = {each: self._judge(each, name) for each in self.rounds}
        if differs:  # a wrong answer is not a faster one
            clocks = {
                each: replace(j, verdict="inconclusive") if j.verdict == "faster" else j
                for each, j in clocks.items()
            }
        effect = comparison.order_effect(self.rounds[clock], name, self._first)
        time, ratio, verdict = clocks[clock].time, clocks[clock].ratio, clocks[clock].verdict
        return Candidate(time, ratio, verdict, name, clocks, effect, differs, self.timings[name])


def _gated(entrants: list[Entrant], each: Iterator[object]) -> list[Round]:
    def take_turn(entrant: Entrant) -> list[float]:
        measured = sample_device(entrant.job, entrant.timed, float("inf"), entrant.wall)
        busy, method = summarise(measured, 0.0).pick(entrant.job.device)
        if busy is None:
            raise Unavailable(method)
        return busy

    return rounds_of(take_turn, entrants, each)


def _findings(
    entries: list[Candidate], jobs: dict[str, Job], rounds: list[Round]
) -> Iterator[Finding]:
    first, seen = entries[0].name, set()
    for entry in entries:
        own_memory = _has_own_arrays(jobs[entry.name], jobs[first])
        yield from comparison.about_candidate(entry, first, rounds, own_memory)
        for finding in entry.timing.findings:
            if finding.code not in (*_OF_THE_PILOT_ONLY, *_ABOUT_THE_MACHINE):
                yield replace(finding, message=f"In {entry.name}: {finding.message}")
            elif finding.code in _ABOUT_THE_MACHINE and finding.code not in seen:
                seen.add(finding.code)
                yield finding


def _has_own_arrays(job: Job, other: Job) -> bool:
    others = set(map(id, arrays_in(other.fn)))
    return bytes_of([a for a in arrays_in(job.fn) if id(a) not in others]) >= _WORTH_PLACING
