"""Choosing which loader settings to try, and which of them wins. It measures nothing itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from truelap.features.loaders.result import Settings, Trial

EQUAL_WITHIN = 0.02  # step times within this share count as equal, since trials are short and noisy
_FINALISTS = 3  # settings that are measured again; each costs a trial
_FINALISTS_WITHIN = 0.08  # share above the fastest step time within which noise may hide the best
_DEFAULT_PREFETCH = 2  # batches for each worker: DataLoader's default
_DEEPEST_PREFETCH = 8  # batches for each worker; each one holds memory
_NOTICEABLE_SHARE = 0.02  # of a step; removing a smaller cost would not count as a gain
_STARVED_SHARE = 0.5  # of a step spent waiting for data; above it, more workers get a second chance
_HEADROOM = 1.15  # times the workers that would just keep up, since batches vary
_WORKER_START_TIME = 0.01  # seconds that starting a worker takes at least, for the first guess
_COSTLY_START_SHARE = 0.05  # of an epoch; a longer start-up makes persistent workers a safe guess

_Attempt = Callable[[Settings], Trial | None]  # runs a trial; None once the budget has run out


@dataclass(frozen=True)
class SearchSpace:
    own: Settings  # the user's settings
    workers: Sequence[int]  # the numbers of workers to choose from, in rising order
    cores: int
    may_pin: bool
    tunes_threads: bool
    floor: float  # seconds a step with a cached batch; 0 if not known
    workers_needed: float  # to just keep up with the step
    epoch: int | None  # batches in an epoch
    splits_cores: bool = False  # whether the step and the workers both compute on the CPU

    def settings_for(self, settings: Settings, workers: int) -> Settings:
        """`settings` with this many workers. If they compete for cores, torch gets the rest."""
        spare = min(self.own.threads, max(1, self.cores - workers))
        threads = spare if self.splits_cores else settings.threads
        return replace(with_workers(settings, workers), threads=threads)


def worker_counts(most: int) -> list[int]:
    """The numbers of workers worth trying: 0, 1, 2, 3, 4, 6, 8, 12, 16 and so on, up to `most`."""
    counts = {0, 1, most, *(n << shift for n in (2, 3) for shift in range(most.bit_length()))}
    return sorted(count for count in counts if count <= most)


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
    """Of the settings that are as good as the fastest, the ones that use the fewest resources."""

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


def explore(space: SearchSpace, first: Trial, attempt: _Attempt) -> None:
    """Guess good settings, and then change one at a time for as long as that makes steps faster."""
    search = _Search(space, first, attempt)
    needed = _HEADROOM * space.workers_needed
    if space.splits_cores:  # if cores are too few for both, divide them by each side's work
        fair_share = space.cores / (1 + space.own.threads / space.workers_needed)
        needed = min(needed, fair_share, space.cores - 1)
    enough = (n for n in space.workers if n >= max(1, needed))
    guess = space.settings_for(space.own, next(enough, space.workers[-1]))
    guess = replace(guess, pin_memory=space.may_pin)
    start_time = guess.num_workers * _WORKER_START_TIME
    if space.epoch and start_time > _COSTLY_START_SHARE * space.epoch * space.floor > 0:
        guess = replace(guess, persistent_workers=True)
    search.try_move(guess, force=True)
    for _ in range(3):
        before = search.current
        search.try_persistent_workers()
        search.try_one_thread()
        search.try_more_workers()
        search.try_toggling_pinning()
        search.try_deeper_prefetch()
        if search.current == before:
            break
    search.try_fewer_workers()


class _Search:
    def __init__(self, space: SearchSpace, first: Trial, attempt: _Attempt) -> None:
        self._space, self._attempt = space, attempt
        self._known: dict[Settings, Trial | None] = {first.settings: first}
        self._moves_made: set[str] = set()
        self.current = first.settings
        if first.num_workers > space.workers[-1]:
            self.current = with_workers(first.settings, space.workers[-1])

    def _time(self, settings: Settings) -> float:
        if settings not in self._known:
            self._known[settings] = self._attempt(settings)
        trial = self._known[settings]
        return math.inf if trial is None or trial.step is None else trial.step

    def try_move(self, settings: Settings, force: bool = False) -> bool:
        """Move to `settings` if they work and are clearly faster, or with `force` if they work."""
        time = self._time(settings)
        if time < math.inf and (force or time * (1 + EQUAL_WITHIN) < self._time(self.current)):
            self.current = settings
            return True
        return False

    def _share_of_step(self, figure: str) -> float:
        self._time(self.current)
        trial = self._known[self.current]
        return (getattr(trial, figure) or 0.0) / trial.step if trial and trial.step else 1.0

    def _first_time(self, move: str) -> bool:
        new = move not in self._moves_made
        self._moves_made.add(move)
        return new

    def try_persistent_workers(self) -> None:
        starting = self._share_of_step("startup") / self._space.epoch if self._space.epoch else 0.0
        if self.current.num_workers and starting > _NOTICEABLE_SHARE:
            self.try_move(replace(self.current, persistent_workers=True))

    def try_one_thread(self) -> None:
        """Idle torch threads spin, so they can hurt even where the step hardly uses them."""
        if not (self._space.tunes_threads and self.current.num_workers and self._could_gain()):
            return
        if self.current.threads > 1 and self._first_time("one thread"):
            self.try_move(replace(self.current, threads=1))

    def _could_gain(self) -> bool:
        return self._time(self.current) > (1 + EQUAL_WITHIN) * self._space.floor

    def try_more_workers(self) -> None:
        """Add workers until that gains nothing. A starved loop retries once, in case of noise."""
        misses = 0
        for workers in self._space.workers:
            if workers > self.current.num_workers:
                waiting = self._share_of_step("wait") if self._could_gain() else 0.0
                misses_allowed = 1 if waiting > _STARVED_SHARE else 0
                if waiting <= _NOTICEABLE_SHARE or misses > misses_allowed:
                    return
                misses += not self.try_move(self._space.settings_for(self.current, workers))

    def try_toggling_pinning(self) -> None:
        if self._space.may_pin and self._first_time("pin"):
            self.try_move(replace(self.current, pin_memory=not self.current.pin_memory))

    def try_deeper_prefetch(self) -> None:
        ahead = self.current.prefetch_factor or _DEEPEST_PREFETCH
        waits = self._could_gain() and self._share_of_step("wait") > _NOTICEABLE_SHARE
        if ahead < _DEEPEST_PREFETCH and waits and self._first_time(f"prefetch {ahead}"):
            self.try_move(replace(self.current, prefetch_factor=2 * ahead))

    def try_fewer_workers(self) -> None:
        """Remove workers for as long as that is no slower."""
        for workers in reversed([n for n in self._space.workers if n < self.current.num_workers]):
            fewer = self._space.settings_for(self.current, workers)
            if not workers:
                fewer = replace(fewer, threads=self._space.own.threads)
            if self._time(fewer) > (1 + EQUAL_WITHIN) * self._time(self.current):
                return
            self.current = fewer
