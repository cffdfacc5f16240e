"""Measuring a loader under given settings. This runs in a child process, so it restores nothing."""

import copy
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from truelap.backends import devices, pytorch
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

START_TIMEOUT = 600.0  # seconds for imports, for building the dataset, and for compiling the step
_FEWEST_BATCHES = 6  # in a trial, so that no single batch decides it
_FEWEST_PER_WORKER = 2  # batches from each worker in a trial, because workers deliver in bursts
_WARM_STEPS = 3  # at least, to warm the step up, and to time it with a cached batch
_WARM_SECONDS = 0.1  # seconds of warm-up at least, so that a short step runs many times
_WORKERS_SAMPLED = 2  # workers whose memory is read; reading is slow, and workers are alike
_MOST_OVERRUN = 6  # times its planned length that a trial may last, to spare the budget


class TrialRecord(NamedTuple):
    trial: Trial
    ran: float = 0.0  # seconds a batch in which the loop's thread ran on a core
    stages: tuple[StageTimes, ...] = ()
    epoch: int | None = None  # batches in an epoch, if known


@dataclass
class _BatchTotals:
    batches: int = 0
    wait: float = 0.0
    ran: float = 0.0
    queued: float = 0.0
    longest_wait: float = 0.0


class _LimitedSampler:
    """A sampler that can end an epoch early, so that persistent workers have no work left over."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.limit: int | None = None

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, self.limit)

    def __len__(self) -> int:
        return len(self._sampler)


class TrialRunner:
    def __init__(self, loader: Any, step: Callable[[Any], object] | None) -> None:
        import torch

        self.loader, self._step, self._torch = loader, step, torch
        self._batch: list[Any] = []
        self._times = ThreadTimes()

    def describe(self) -> tuple[Settings, bool, bool, bool]:
        """The user's settings, and whether there is a step, a GPU and an iterable dataset."""
        loader, torch = self.loader, self._torch
        settings = Settings(
            loader.num_workers,
            loader.prefetch_factor if loader.num_workers else None,
            bool(loader.pin_memory),
            bool(loader.persistent_workers),
            torch.get_num_threads(),
        )
        iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        return settings, self._step is not None, bool(pytorch.usable_accelerator()), iterable

    def hardware(self) -> tuple[dict[str, Any], bool]:
        backend = devices.in_use()
        return environment.describe(backend.gpus()), backend.asynchronous

    def find_duplicates(self, is_finite: bool) -> Finding | None:
        return duplicates.find(self.loader, is_finite)

    def floor(self, settings: Settings, seconds: float) -> float:
        """Seconds a step with one cached batch, timed for about `seconds`."""
        self._prepare(settings)
        pin = patching.find(hookpoints.PIN) if settings.pin_memory else None
        usable = pin and pytorch.usable_accelerator()
        batch = getattr(*pin)(self._batch[0]) if pin and usable else self._batch[0]
        self._time_cached_batch(batch, 1, 0)
        return self._time_cached_batch(batch, _WARM_STEPS, seconds)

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
            memory = self._prime_workers(loader, sampler) if settings.persistent_workers else None
            figures, ran, epoch, steady_memory = self._time_epochs(loader, settings, seconds)
            if steady_memory is None and memory is None and settings.num_workers:
                memory = self._prime_workers(loader, sampler)
        hookpoints.forget_iterator(loader)
        ready = settings.num_workers * (settings.prefetch_factor or 0)
        held = (steady_memory or memory or 0) + ready * bytes_of(arrays_in(self._batch))
        trial = Trial(**asdict(settings), **figures, memory=held)
        return TrialRecord(trial, ran, tuple(totals.values()), epoch)

    def _prepare(self, settings: Settings) -> None:
        self._torch.set_num_threads(settings.threads)
        if self._batch:
            return
        loader, sampler = self._configured(settings)
        sampler.limit = max(1, settings.num_workers)
        vars(loader).update(pin_memory=False, persistent_workers=False)
        if not (first := list(loader)[:1]):
            raise ValueError("the loader yields no batch")
        alive(START_TIMEOUT)  # the first step may compile
        self._time_cached_batch(first[0], _WARM_STEPS, _WARM_SECONDS if self._step else 0)
        self._batch = first

    def _time_cached_batch(self, batch: Any, fewest: int, seconds: float) -> float:
        wait, count, copying = devices.in_use().wait, 0, 0.0
        wait()
        began = time.perf_counter()
        while count < fewest or time.perf_counter() - began < seconds:
            before = time.perf_counter()
            fresh = with_data_replaced(batch, lambda array: array)  # a step may empty the batch
            copying += time.perf_counter() - before
            if self._step:
                self._step(fresh)
            count += 1
            if self._batch:
                alive()
        returned = time.perf_counter()
        devices.in_use().wait()
        draining = time.perf_counter() - returned
        return (returned - began + draining - max(0.0, copying - draining)) / count

    def _configured(self, settings: Settings) -> tuple[Any, _LimitedSampler]:
        """A copy of the loader with `settings` put straight into its attributes.

        A DataLoader refuses some assignments, and a subclass may have another constructor.
        """
        loader = copy.copy(self.loader)
        hookpoints.forget_iterator(loader)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = _LimitedSampler(getattr(loader, name))
        changes = {key: value for key, value in asdict(settings).items() if key != "threads"}
        timeout = loader.timeout if settings.num_workers else 0
        vars(loader).update(changes, timeout=timeout, **{name: sampler})
        return loader, sampler

    def _prime_workers(self, loader: Any, sampler: _LimitedSampler) -> int:
        """Start the workers, read one batch from each, and return their memory in bytes."""
        sampler.limit, memory = loader.num_workers, 0
        with loader_stages.in_workers_of(loader):
            batches = iter(loader)
        for _ in batches:
            memory = memory or _workers_memory()
            alive()
        sampler.limit = None
        return memory

    def _time_epochs(
        self, loader: Any, settings: Settings, seconds: float
    ) -> tuple[dict[str, Any], float, int | None, int | None]:
        """Time short epochs whole; project a long one from its start-up and its steady steps."""
        now, wait, cycle = time.perf_counter, devices.in_use().wait, max(1, settings.num_workers)
        whole, starts, epoch, began = _BatchTotals(), [], None, now()
        while True:
            done, epoch_began, steady, steady_began = 0, now(), _BatchTotals(), 0.0
            with loader_stages.in_workers_of(loader):
                batches = iter(loader)
            whole.wait += now() - epoch_began
            while (first := self._one_step(batches, whole, steady)) is not None:
                done += 1
                if done == 1:
                    starts.append(first - epoch_began)
                if done == cycle:  # the workers' first batches all came at once, so leave them out
                    wait()
                    steady, steady_began = _BatchTotals(), now()
                enough = done > cycle and _is_enough(steady, now() - steady_began, seconds, cycle)
                if enough and not epoch and done % cycle == 0:
                    wait()
                    steady_step, length = (now() - steady_began) / steady.batches, _length(loader)
                    total = now() - epoch_began + steady_step * (length - done) if length else 0.0
                    step = total / length if length and length >= done else steady_step
                    figures = _figures(steady, step, steady_step, starts)
                    return figures, steady.ran / steady.batches, length, _workers_memory()
            if not (epoch := done):
                raise ValueError("the loader yields no batch in its next epoch")
            if now() - began >= seconds:
                wait()
                step = (now() - began) / whole.batches
                return _figures(whole, step, step, starts), whole.ran / whole.batches, epoch, None

    def _one_step(self, batches: Iterator[Any], *tallies: _BatchTotals) -> float | None:
        """Fetch a batch and run the step. Returns when the batch came; None at the epoch's end."""
        asked = time.perf_counter()
        batch = next(batches, self)
        came = time.perf_counter()
        before = after = None
        if batch is not self and self._step:
            before = self._times.read()
            self._step(batch)
            after = self._times.read()
        for totals in tallies:
            totals.batches += batch is not self
            totals.wait += came - asked
            totals.longest_wait = max(totals.longest_wait, came - asked)
            if before and after:
                totals.ran += after[0] - before[0]
                totals.queued += after[1] - before[1]
        alive()
        return None if batch is self else came


def _is_enough(steady: _BatchTotals, elapsed: float, seconds: float, cycle: int) -> bool:
    """Whether a trial can end: it has run long enough, and no single stall dominates its time."""
    if elapsed >= _MOST_OVERRUN * seconds:
        return steady.batches >= 2
    stalled = steady.longest_wait > max(elapsed / 8, 3 * cycle * elapsed / steady.batches)
    fewest = max(_FEWEST_BATCHES, _FEWEST_PER_WORKER * cycle)
    return elapsed >= seconds and steady.batches >= fewest and not stalled


def _figures(totals: _BatchTotals, step: float, mean: float, starts: list[float]) -> dict[str, Any]:
    """Fields of a `Trial`. `mean` is the mean time of the steps that `totals` covers."""
    wait = totals.wait / totals.batches
    return {
        "step": step,
        "wait": wait,
        "compute": max(0.0, mean - wait),
        "queued": totals.queued / totals.batches if totals.ran else None,
        "startup": fmean(starts),
        "batches": totals.batches,
    }


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _workers_memory() -> int:
    import psutil

    workers, sizes = multiprocessing.active_children(), []
    for worker in workers[:_WORKERS_SAMPLED]:
        with suppress(psutil.Error):
            sizes.append(psutil.Process(worker.pid).memory_full_info().uss)
    return round(fmean(sizes) * len(workers)) if sizes else 0
