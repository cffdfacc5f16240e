"""Trying one setting of a loader. This runs in a process of its own, and keeps nothing tidy."""

import copy
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from truelap.backends import devices
from truelap.backends.pytorch import hookpoints
from truelap.features.loaders import duplicates
from truelap.features.loaders.result import Settings, Trial
from truelap.introspect import patching
from truelap.introspect.copies import with_data_replaced
from truelap.introspect.objects import arrays_in, bytes_of
from truelap.introspect.patching import Patches
from truelap.results.findings import Finding
from truelap.system import environment
from truelap.system.children import alive
from truelap.system.cpu import ThreadTimes
from truelap.watching.hooks import loader_stages
from truelap.watching.journal import StageTimes
from truelap.watching.journal_writer import added

TO_START = 600.0  # seconds for imports, for building the dataset, and for compiling the step
_FEWEST_BATCHES, _FEWEST_ROUNDS = 6, 2
_WARM_STEPS, _WARM_SECONDS = 3, 0.1
_WORKERS_WEIGHED, _OVERTIME = 2, 6


class TrialRecord(NamedTuple):
    trial: Trial
    ran: float = 0.0
    """The loop's thread, on a core, for a batch."""
    stages: tuple[StageTimes, ...] = ()
    epoch: int | None = None
    """Its batches, if that is known."""


@dataclass
class _BatchTotals:
    batches: int = 0
    wait: float = 0.0
    ran: float = 0.0
    queued: float = 0.0
    longest_wait: float = 0.0


class _FirstFew:
    """A sampler that can end an epoch early, so that persistent workers finish nothing idle."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.limit: int | None = None

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, self.limit)

    def __len__(self) -> int:
        return len(self._sampler)


class Rig:
    def __init__(self, loader: Any, step: Callable[[Any], object] | None) -> None:
        import torch

        self.loader, self._step, self._torch = loader, step, torch
        self._batch: list[Any] = []
        self._times = ThreadTimes()

    def own_settings(self) -> tuple[Settings, bool, bool, bool]:
        """Also whether there is a step, whether pinning could help, and whether it is iterable."""
        loader, torch = self.loader, self._torch
        settings = Settings(
            loader.num_workers,
            loader.prefetch_factor if loader.num_workers else None,
            bool(loader.pin_memory),
            bool(loader.persistent_workers),
            torch.get_num_threads(),
        )
        iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        return settings, self._step is not None, torch.accelerator.is_available(), iterable

    def hardware(self) -> tuple[dict[str, Any], bool]:
        backend = devices.in_use()
        return environment.describe(backend.gpus()), backend.asynchronous

    def find_duplicates(self, is_finite: bool) -> Finding | None:
        return duplicates.find(self.loader, is_finite)

    def floor(self, settings: Settings, seconds: float) -> float:
        self._prepare(settings)
        pin = patching.find(hookpoints.PIN) if settings.pin_memory else None
        usable = pin and self._torch.accelerator.is_available()
        batch = getattr(*pin)(self._batch[0]) if pin and usable else self._batch[0]
        self._repeat(batch, 1, 0)
        return self._repeat(batch, _WARM_STEPS, seconds)

    def measure(self, settings: Settings, seconds: float, with_stages: bool) -> TrialRecord:
        self._prepare(settings)
        loader, sampler = self._configured(settings)
        totals: dict[object, StageTimes] = {}

        def collect(batch: StageTimes) -> None:
            key = batch.dataset, batch.first_batches
            totals[key] = added(totals.get(key), batch)

        # Without workers, timing the stages would slow the very loop that is being timed.
        with Patches() as patches:
            if with_stages or settings.num_workers:
                loader_stages.install(patches, collect)
            memory = self._one_round(loader, sampler) if settings.persistent_workers else None
            trial, ran, epoch, weighed = self._epochs(loader, settings, seconds)
            if weighed is None and memory is None and settings.num_workers:
                memory = self._one_round(loader, sampler)
        hookpoints.forget_iterator(loader)
        ready = settings.num_workers * (settings.prefetch_factor or 0)
        held = (weighed or memory or 0) + ready * bytes_of(arrays_in(self._batch))
        return TrialRecord(
            Trial(**asdict(settings), **trial, memory=held), ran, (*totals.values(),), epoch
        )

    def _prepare(self, settings: Settings) -> None:
        self._torch.set_num_threads(settings.threads)
        if self._batch:
            return
        loader, sampler = self._configured(settings)
        sampler.limit = max(1, settings.num_workers)
        vars(loader).update(pin_memory=False, persistent_workers=False)
        if not (first := list(loader)[:1]):
            raise ValueError("the loader yields no batch")
        alive(TO_START)  # the first step may compile
        self._repeat(first[0], _WARM_STEPS, _WARM_SECONDS if self._step else 0)
        self._batch = first

    def _repeat(self, batch: Any, fewest: int, seconds: float) -> float:
        wait, count, copying = devices.in_use().wait, 0, 0.0
        wait()
        began = time.perf_counter()
        while count < fewest or time.perf_counter() - began < seconds:
            before = time.perf_counter()
            own = with_data_replaced(batch, lambda array: array)  # a step may empty its dict
            copying += time.perf_counter() - before
            if self._step:
                self._step(own)
            count += 1
            if self._batch:
                alive()
        returned = time.perf_counter()
        devices.in_use().wait()
        draining = time.perf_counter() - returned
        return (returned - began + draining - max(0.0, copying - draining)) / count

    def _configured(self, settings: Settings) -> tuple[Any, _FirstFew]:
        """A copy, since a DataLoader refuses some changes and a subclass may take other options."""
        loader = copy.copy(self.loader)
        hookpoints.forget_iterator(loader)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = _FirstFew(getattr(loader, name))
        changes = {key: value for key, value in asdict(settings).items() if key != "threads"}
        timeout = loader.timeout if settings.num_workers else 0
        vars(loader).update(changes, timeout=timeout, **{name: sampler})
        return loader, sampler

    def _one_round(self, loader: Any, sampler: _FirstFew) -> int:
        """A batch from each worker. Returns their memory."""
        sampler.limit, memory = loader.num_workers, 0
        with loader_stages.in_workers_of(loader):
            batches = iter(loader)
        for _ in batches:
            memory = memory or _workers_memory()
            alive()
        sampler.limit = None
        return memory

    def _epochs(
        self, loader: Any, settings: Settings, seconds: float
    ) -> tuple[dict[str, Any], float, int | None, int | None]:
        """Short epochs are timed whole. A long one is projected from its start and steady pace."""
        now, wait, cycle = time.perf_counter, devices.in_use().wait, max(1, settings.num_workers)
        whole, starts, epoch, began = _BatchTotals(), [], None, now()
        while True:
            done, opened, steady, since = 0, now(), _BatchTotals(), 0.0
            with loader_stages.in_workers_of(loader):
                batches = iter(loader)
            whole.wait += now() - opened
            while (first := self._one_step(batches, whole, steady)) is not None:
                done += 1
                if done == 1:
                    starts.append(first - opened)
                if done == cycle:  # the first round came all at once
                    wait()
                    steady, since = _BatchTotals(), now()
                enough = done > cycle and _is_enough(steady, now() - since, seconds, cycle)
                if enough and not epoch and done % cycle == 0:
                    wait()
                    pace, length = (now() - since) / steady.batches, _length(loader)
                    total = now() - opened + pace * (length - done) if length else 0.0
                    step = total / length if length and length >= done else pace
                    figures = _figures(steady, step, pace, starts)
                    return figures, steady.ran / steady.batches, length, _workers_memory()
            if not (epoch := done):
                raise ValueError("the loader yields no batch in its next epoch")
            if now() - began >= seconds:
                wait()
                step = (now() - began) / whole.batches
                return _figures(whole, step, step, starts), whole.ran / whole.batches, epoch, None

    def _one_step(self, batches: Iterator[Any], *tallies: _BatchTotals) -> float | None:
        """When the batch came, or None at the epoch's end."""
        asked = time.perf_counter()
        batch = next(batches, self)
        came = time.perf_counter()
        before = after = None
        if batch is not self and self._step:
            before = self._times.read()
            self._step(batch)
            after = self._times.read()
        for tally in tallies:
            tally.batches += batch is not self
            tally.wait += came - asked
            tally.longest_wait = max(tally.longest_wait, came - asked)
            if before and after:
                tally.ran += after[0] - before[0]
                tally.queued += after[1] - before[1]
        alive()
        return None if batch is self else came


def _is_enough(steady: _BatchTotals, elapsed: float, seconds: float, cycle: int) -> bool:
    """A trial goes on while one stall would sway it, but slow batches must not eat the budget."""
    if elapsed >= _OVERTIME * seconds:
        return steady.batches >= 2
    stalled = steady.longest_wait > max(elapsed / 8, 3 * cycle * elapsed / steady.batches)
    fewest = max(_FEWEST_BATCHES, _FEWEST_ROUNDS * cycle)
    return elapsed >= seconds and steady.batches >= fewest and not stalled


def _figures(tally: _BatchTotals, step: float, pace: float, starts: list[float]) -> dict[str, Any]:
    wait = tally.wait / tally.batches
    return {
        "step": step,
        "wait": wait,
        "compute": max(0.0, pace - wait),
        "queued": tally.queued / tally.batches if tally.ran else None,
        "startup": fmean(starts),
        "batches": tally.batches,
    }


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _workers_memory() -> int:
    import psutil

    workers, sizes = multiprocessing.active_children(), []
    for worker in workers[:_WORKERS_WEIGHED]:
        with suppress(psutil.Error):
            sizes.append(psutil.Process(worker.pid).memory_full_info().uss)
    return round(fmean(sizes) * len(workers)) if sizes else 0
