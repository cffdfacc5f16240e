"""Running a loader's trials within the budget, and building the result from them."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from operator import attrgetter

from truelap.backends.pytorch import hookpoints
from truelap.core.log import progress, tolerating
from truelap.core.units import duration, plural
from truelap.features.loaders import search
from truelap.features.loaders.result import Settings, Trial, Tuning
from truelap.features.loaders.trial import TrialRecord, TrialRunner
from truelap.features.loaders.trial_process import MakeLoader, TrialProcess
from truelap.features.training import stage_costs
from truelap.results.findings import Finding
from truelap.system import cpu, environment
from truelap.system.children import ChildError, ChildLost
from truelap.watching.hooks.loader_stages import PINNED, PINNING

MOST_WORKERS = 1024  # a larger number is a typing slip
_TRIALS_IN_BUDGET = 100  # trial lengths in the budget; a search needs fewer, but each can overrun
_SHORTEST_TRIAL = 0.25  # seconds; a shorter trial is mostly noise
_LONGEST_TRIAL = 5.0  # seconds; a longer trial adds little precision
_SEARCH_SHARE = 0.75  # of the budget; the rest is for measuring the finalists again
_SHORTEST_TIMEOUT = 3.0  # seconds for a batch or a step, so that a small budget can still work
_MOSTLY_WAITING = 0.6  # of a fetch; a worker that spends less on a core mostly waits for storage


def run(
    make: MakeLoader, budget: float, counts: Sequence[int] | None, name: str, fork: bool = False
) -> Tuning:
    with closing(TrialProcess(make, _step_timeout(budget), fork)) as process:
        try:
            return _Tuner(process, budget).tune(counts, name)
        except ChildLost as error:
            raise ChildLost(f"no trial could start: {error}") from None


def _step_timeout(budget: float) -> float:
    """Seconds that one batch or one step may take before its trial counts as stuck."""
    return max(_SHORTEST_TIMEOUT, budget / 4)


def trial_length(budget: float) -> float:
    return min(max(budget / _TRIALS_IN_BUDGET, _SHORTEST_TRIAL), _LONGEST_TRIAL)


class _Tuner:
    def __init__(self, process: TrialProcess, budget: float) -> None:
        self._process, self._budget = process, budget
        self._began, self._seconds = time.monotonic(), trial_length(budget)
        self._measured: list[TrialRecord] = []
        self._out_of_budget = False
        progress("starting")
        described = process.call(TrialRunner.describe)
        self._own, self._has_step, self._has_gpu, self._iterable = described

    def tune(self, counts: Sequence[int] | None, name: str) -> Tuning:
        own = self._own
        first = self._measure(search.with_workers(own, counts[0]) if counts else own)
        several = max(counts) > 1 if counts else True
        duplicates = self._duplicates() if self._iterable and several else None
        floor = self._floor(first)
        described, on_gpu = environment.describe({}), False
        with tolerating("describing the hardware", ChildLost):
            described, on_gpu = self._process.call(TrialRunner.hardware)
        if counts:
            for count in counts[1:]:
                self._attempt(search.with_workers(own, count), until=1.0)
        else:
            space = self._space(floor, on_gpu, 1 if duplicates else None)
            search.explore(space, first, self._attempt)
        winner = self._confirm(1 if duplicates else MOST_WORKERS)
        if winner and (winner.threads, winner.pin_memory) != (first.threads, first.pin_memory):
            floor = min(filter(None, (floor, self._floor(winner))), default=None)
        found = tuple(filter(None, (duplicates, *self._contention())))
        return Tuning(
            name=name,
            trials=tuple(self._trials()),
            own=own,
            winner=winner,
            floor=floor,
            hardware=environment.hardware(described),
            stages=self._stages(),
            batch=next((costs.batch for costs in self._known_costs()), None),
            methods=dict(self._methods(winner)),
            out_of_budget=self._out_of_budget,
            findings=found,
            environment=described,
        )

    def _trials(self) -> list[Trial]:
        return [measured.trial for measured in self._measured]

    def _spent(self) -> float:
        return time.monotonic() - self._began - self._process.paused

    def _attempt(self, settings: Settings, until: float = _SEARCH_SHARE) -> Trial | None:
        if len(self._measured) > 1 and self._spent() > until * self._budget:
            self._out_of_budget = True
            return None
        return self._measure(settings)

    def _measure(self, settings: Settings, repeat: bool = False) -> Trial:
        progress(f"trial {len(self._measured) + 1}: {plural(settings.num_workers, 'worker')}")
        untimed = not any(measured.stages for measured in self._measured)  # no stage times yet
        try:
            measured = self._process.call(TrialRunner.measure, settings, self._seconds, untimed)
        except ChildError as error:
            died = isinstance(error, ChildLost) or hookpoints.WORKER_DIED in error.problem
            if not died and not self._measured and settings == self._own:
                raise  # the user's own loop would fail in the same way
            measured = TrialRecord(Trial(**asdict(settings), error=error.problem))
        self._measured.append(measured._replace(trial=replace(measured.trial, repeat=repeat)))
        return self._measured[-1].trial

    def _floor(self, trial: Trial) -> float | None:
        with tolerating("timing the step with a cached batch", ChildError):
            if self._has_step and trial.step is not None:
                return self._process.call(TrialRunner.floor, trial.settings, self._seconds / 2)
        return None

    def _duplicates(self) -> Finding | None:
        progress("looking for duplicate samples")
        with tolerating("looking for duplicates", ChildError):  # the trials will show the failure
            return self._process.call(TrialRunner.find_duplicates, bool(self._epoch()))
        return None

    def _epoch(self) -> int | None:
        return next((measured.epoch for measured in self._measured if measured.epoch), None)

    def _costs(self, measured: TrialRecord) -> stage_costs.Costs | None:
        return stage_costs.costs(measured.stages, {e.dataset for e in measured.stages} - {PINNED})

    def _space(self, floor: float | None, on_gpu: bool, most: int | None) -> search.SearchSpace:
        cores, costs = math.ceil(cpu.cores()), self._costs(self._measured[0])
        # Workers that mostly wait for storage can share a core.
        waits = costs is not None and costs.cpu < _MOSTLY_WAITING * costs.batch
        return search.SearchSpace(
            own=self._own,
            workers=search.worker_counts(most or cores * (2 if waits else 1)),
            cores=cores,
            may_pin=self._has_step and self._has_gpu and on_gpu,
            tunes_threads=self._has_step,
            floor=floor or 0.0,
            workers_needed=costs.batch / floor if costs and floor else math.inf if costs else 1,
            epoch=self._epoch(),
            splits_cores=bool(floor and costs) and not (on_gpu or waits),
        )

    def _confirm(self, most_workers: int) -> Trial | None:
        """Measure the finalists again and pick the winner: the best of many is partly luck."""

        def times() -> dict[Settings, float]:
            failed = {trial.settings for trial in self._trials() if trial.error}
            allowed = (t for t in self._trials() if t.num_workers <= most_workers)
            return search.means(trial for trial in allowed if trial.settings not in failed)

        remeasured = set()
        for settings in search.finalists(times(), self._own):
            if self._spent() < self._budget:
                self._measure(settings, repeat=True)
                remeasured.add(settings)
        best = search.choose(times(), self._own)
        if best and best not in remeasured and self._spent() < self._budget:
            self._measure(best, repeat=True)  # the finalists were slower than they had seemed
            remeasured.add(best)
        confirmed = {settings: time for settings, time in times().items() if settings in remeasured}
        chosen = search.choose(confirmed or times(), self._own)
        self._out_of_budget |= bool(chosen) and chosen not in remeasured
        return next((trial for trial in self._trials()[::-1] if trial.settings == chosen), None)

    def _known_costs(self) -> list[stage_costs.Costs]:
        """The trials' stage costs, fewest workers first, since workers slow each other down."""
        ordered = sorted(self._measured, key=lambda measured: measured.trial.num_workers)
        return list(filter(None, map(self._costs, ordered)))

    def _stages(self) -> dict[str, float]:
        known = [costs.stages for costs in self._known_costs()]
        pinning = next(({PINNING: found[PINNING]} for found in known if PINNING in found), {})
        merged = (pinning | known[0]) if known else {}
        return dict(sorted(merged.items(), key=lambda stage: -stage[1]))

    def _contention(self) -> Iterator[Finding]:
        """A cpu-contention finding for the user's settings, or else for the trial hurt most."""

        def order(measured: TrialRecord) -> tuple[bool, float]:
            return measured.trial.settings != self._own, -(measured.trial.queued or 0)

        for measured in sorted(self._measured, key=order):
            trial, costs = measured.trial, self._costs(measured)
            if trial.num_workers and trial.step and trial.compute and trial.queued and costs:
                found = stage_costs.about_contention(
                    compute=trial.compute,
                    ran=measured.ran,
                    queued=trial.queued,
                    workers=trial.num_workers,
                    worker_cores=costs.cpu / trial.step,
                    threads=trial.threads,
                    cores=cpu.cores(),
                )
                if finding := next(found, None):
                    yield finding
                    return

    def _methods(self, winner: Trial | None) -> Iterator[tuple[str, str]]:
        epoch = self._epoch()
        start = "leaves out the loader's start-up"
        if epoch:
            start = f"includes the loader's start-up, spread over the epoch's {epoch:,} batches"
        yield "step", f"trials of {duration(self._seconds)} or more; step time {start}"
        if self._out_of_budget:
            yield "budget", "the budget ran out"
        worker_settings = attrgetter("num_workers", "persistent_workers")
        if winner and worker_settings(winner) != worker_settings(self._own):
            yield "random", "with other worker settings, random transforms draw other numbers"
        if winner and winner.persistent_workers and not self._own.persistent_workers:
            yield "persistent", "persistent workers do not see changes made to the dataset later"
