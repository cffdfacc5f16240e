"""Choosing which loader settings to try, and which of them wins. It measures nothing itself."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from truelap.features.loaders.result import Settings, Trial

EQUAL_WITHIN = 0.02
_FINALISTS, _FINALISTS_WITHIN = 3, 0.08
_DEFAULT_PREFETCH, _DEEPEST_PREFETCH = 2, 8
_WORTH_TRYING, _STARVED = 0.02, 0.5  # of a step
_HEADROOM = 1.15
_TO_START_A_WORKER, _SURELY = 0.01, 0.05  # seconds at least; and a share of an epoch


@dataclass(frozen=True)
class Space:
    own: Settings
    workers: Sequence[int]
    cores: int
    may_pin: bool
    tunes_threads: bool
    floor: float
    """The step with a cached batch; 0 if not known."""
    needed: float
    """The workers that would just keep up with the step."""
    epoch: int | None
    splits_cores: bool = False
    """Whether the step and the workers both compute on the CPU."""

    def moved(self, settings: Settings, workers: int) -> Settings:
        """Where cores are split, torch gets those that the workers leave."""
        spare = min(self.own.threads, max(1, self.cores - workers))
        return replace(
            with_workers(settings, workers),
            threads=spare if self.splits_cores else settings.threads,
        )


def ladder(most: int) -> list[int]:
    """0, 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    rungs = {0, 1, most, *(n << shift for n in (2, 3) for shift in range(most.bit_length()))}
    return sorted(rung for rung in rungs if rung <= most)


def with_workers(settings: Settings, workers: int) -> Settings:
    if not workers:
        return replace(settings, num_workers=0, prefetch_factor=None, persistent_workers=False)
    prefetch = settings.prefetch_factor or _DEFAULT_PREFETCH
    return replace(settings, num_workers=workers, prefetch_factor=prefetch)


def means(trials: Iterable[Trial]) -> dict[Settings, float]:
    steps = defaultdict(list)
    for trial in trials:
        if trial.step is not None:
            steps[trial.settings].append(trial.step)
    return {settings: fmean(times) for settings, times in steps.items()}


def choose(times: dict[Settings, float], own: Settings) -> Settings | None:
    """The cheapest of those that are as good as the fastest."""

    def cost(s: Settings) -> tuple[float, ...]:
        rest = s.persistent_workers, s.pin_memory, s.threads != own.threads
        return s.num_workers, s.prefetch_factor or 0, *rest, times[s]

    limit = (1 + EQUAL_WITHIN) * min(times.values(), default=0)
    return min((s for s in times if times[s] <= limit), key=cost, default=None)


def finalists(times: dict[Settings, float], own: Settings) -> list[Settings]:
    if not (chosen := choose(times, own)):
        return []
    limit = (1 + _FINALISTS_WITHIN) * min(times.values())
    close = sorted((s for s in times if times[s] <= limit), key=times.__getitem__)
    return list(dict.fromkeys([chosen, *close]))[:_FINALISTS]


def explore(space: Space, first: Trial, attempt: Callable[[Settings], Trial | None]) -> None:
    """Change one setting at a time, from a guess. `attempt` gives None once time has run out."""
    search = _Search(space, first, attempt)
    needed = _HEADROOM * space.needed
    if space.splits_cores:  # by the work that each side has, if both cannot have enough
        needed = min(needed, space.cores / (1 + space.own.threads / space.needed), space.cores - 1)
    enough = (n for n in space.workers if n >= max(1, needed))
    guess = space.moved(space.own, next(enough, space.workers[-1]))
    guess = replace(guess, pin_memory=space.may_pin)
    if (
        space.epoch
        and guess.num_workers * _TO_START_A_WORKER > _SURELY * space.epoch * space.floor > 0
    ):
        guess = replace(guess, persistent_workers=True)
    search.tries(guess, go_on_from_it=True)
    for _ in range(3):
        before = search.here
        search.keep_workers_alive()
        search.share_cores()
        search.climb()
        search.toggle_pinning()
        search.prefetch_further()
        if search.here == before:
            break
    search.descend()


class _Search:
    def __init__(
        self, space: Space, first: Trial, attempt: Callable[[Settings], Trial | None]
    ) -> None:
        self._space, self._attempt = space, attempt
        self._known: dict[Settings, Trial | None] = {first.settings: first}
        self._asked: set[str] = set()
        allowed = first.num_workers <= space.workers[-1]
        self.here = first.settings if allowed else with_workers(first.settings, space.workers[-1])

    def _time(self, settings: Settings) -> float:
        if settings not in self._known:
            self._known[settings] = self._attempt(settings)
        trial = self._known[settings]
        return float("inf") if trial is None or trial.step is None else trial.step

    def tries(self, settings: Settings, go_on_from_it: bool = False) -> bool:
        """Moves there if it is clearly faster."""
        time = self._time(settings)
        if time < float("inf") and (
            go_on_from_it or time * (1 + EQUAL_WITHIN) < self._time(self.here)
        ):
            self.here = settings
            return True
        return False

    def _share(self, figure: str) -> float:
        self._time(self.here)
        trial = self._known[self.here]
        return (getattr(trial, figure) or 0.0) / trial.step if trial and trial.step else 1.0

    def _once(self, move: str) -> bool:
        new = move not in self._asked
        self._asked.add(move)
        return new

    def keep_workers_alive(self) -> None:
        starting = self._share("startup") / self._space.epoch if self._space.epoch else 0.0
        if self.here.num_workers and starting > _WORTH_TRYING:
            self.tries(replace(self.here, persistent_workers=True))

    def share_cores(self) -> None:
        """Idle torch threads spin, so they can hurt even where the step hardly uses them."""
        if not (self._space.tunes_threads and self.here.num_workers and self._could_gain()):
            return
        if self.here.threads > 1 and self._once("one thread"):
            self.tries(replace(self.here, threads=1))

    def _could_gain(self) -> bool:
        return self._time(self.here) > (1 + EQUAL_WITHIN) * self._space.floor

    def climb(self) -> None:
        """While the loop waits much, one rung that gains nothing may be noise."""
        misses = 0
        for workers in self._space.workers:
            if workers > self.here.num_workers:
                waiting = self._share("wait") if self._could_gain() else 0.0
                if waiting <= _WORTH_TRYING or misses > (waiting > _STARVED):
                    return
                misses += not self.tries(self._space.moved(self.here, workers))

    def toggle_pinning(self) -> None:
        if self._space.may_pin and self._once("pin"):
            self.tries(replace(self.here, pin_memory=not self.here.pin_memory))

    def prefetch_further(self) -> None:
        ahead = self.here.prefetch_factor or _DEEPEST_PREFETCH
        waits = self._could_gain() and self._share("wait") > _WORTH_TRYING
        if ahead < _DEEPEST_PREFETCH and waits and self._once(f"prefetch {ahead}"):
            self.tries(replace(self.here, prefetch_factor=2 * ahead))

    def descend(self) -> None:
        """Fewer workers, while that is no slower."""
        for workers in reversed([n for n in self._space.workers if n < self.here.num_workers]):
            fewer = self._space.moved(self.here, workers)
            if not workers:
                fewer = replace(fewer, threads=self._space.own.threads)
            if self._time(fewer) > (1 + EQUAL_WITHIN) * self._time(self.here):
                return
            self.here = fewer
