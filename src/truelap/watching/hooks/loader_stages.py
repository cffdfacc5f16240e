"""Timing the stages of a data pipeline, in whichever process runs them.

The stages are wrapped only while a chosen batch is being fetched. A worker pickles its times with
the batch, and unpickling in the loop's process separates them again.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from truelap.backends.pytorch import hookpoints
from truelap.core.log import tolerating
from truelap.introspect import patching
from truelap.introspect.patching import Function, Patches
from truelap.watching.hooks import pipeline
from truelap.watching.journal import StageTimes

PINNING, COLLATE = "pinning", "collate"
PINNED = 0  # the dataset id in the entries for pinning, whose thread does not know the dataset
# Wrapping takes a few tenths of a millisecond, so after the first batches only some are timed.
_FIRST_BATCHES = 6  # these are all timed by stage
_PAUSE_PER_COST = 400  # the pause after a timed batch, in times what wrapping cost: 0.25% overhead
_LONGEST_PAUSE = 0.5  # seconds, so that one slow wrapping does not stop the timing for long
_STALL_FACTOR = 5  # a batch has stalled if it takes this many times the quickest timed one
_SHORTEST_STALL = 0.03  # and this many seconds, so that jitter in quick batches does not count
_BATCHES_AFTER_STALL = 100  # these are all timed by stage, to catch the next stall
_MOST_DATASETS = 64  # schedules remembered at once, to bound memory

_sink: Callable[[StageTimes], object] | None = None
_worker_of: int | None = None  # in a worker, the id that its dataset has in the loop's process
_busy = threading.Lock()
on_worker_start: list[Callable[[], None]] = []  # to end a watch that a worker inherited or began


class _StageClock:
    """The time in each stage, without that of the stages that it calls."""

    def __init__(self, root: str) -> None:
        self.thread: int | None = threading.get_ident()
        self.seconds = {root: 0.0}
        self.root = self.stage = root
        self._since = time.perf_counter()

    def switch(self, stage: str) -> str:
        now, old = time.perf_counter(), self.stage
        self.seconds[old] = self.seconds.get(old, 0.0) + now - self._since
        self._since, self.stage = now, stage
        return old

    def timed(self, function: Function, name_of: Callable[[tuple[Any, ...]], str | None]) -> Any:
        def stage(*args: Any, **kwargs: Any) -> Any:
            if self.thread != threading.get_ident() or (name := name_of(args)) is None:
                return function(*args, **kwargs)
            outer = self.switch(name)
            try:
                return function(*args, **kwargs)
            finally:
                self.switch(outer)

        return update_wrapper(stage, function)


def install(patches: Patches, sink: Callable[[StageTimes], object] | None) -> None:
    global _sink
    _sink = sink
    patches.callback(globals().update, _sink=None)
    for path in hookpoints.FETCHES:
        patches.wrap(path, _fetch)
    patches.wrap(hookpoints.PIN, _pin)


class _Schedule:
    """Which of a dataset's batches are timed by stage. The rest are timed only as a whole."""

    def __init__(self) -> None:
        self.fetched, self.all_until, self.due = 0, _FIRST_BATCHES, 0.0
        self.stall = math.inf
        self.usual_size = 1
        self.untimed, self.samples, self.seconds = 0, 0, 0.0

    def report(self, timed: StageTimes) -> StageTimes:
        whole = timed._replace(
            untimed=self.untimed, untimed_samples=self.samples, untimed_seconds=self.seconds
        )
        self.untimed, self.samples, self.seconds = 0, 0, 0.0
        return whole


def _batch_size(collates: bool, index: Any) -> int:
    """The samples in a batch, or 0 if its indices do not tell: an IterableDataset's are None."""
    listed = collates and type(index) is list and index and index[0] is not None
    return len(index) if listed else 0


def _fetch(fetch: Function) -> Function:
    schedules: dict[int, _Schedule] = {}

    def hook(fetcher: Any, index: Any) -> Any:
        dataset, collates = hookpoints.fetcher_parts(fetcher)
        if (plan := schedules.get(key := id(dataset))) is None:
            if len(schedules) > _MOST_DATASETS:
                schedules.clear()
            plan = schedules[key] = _Schedule()
        plan.fetched, began = plan.fetched + 1, time.monotonic()
        wanted = plan.fetched <= plan.all_until or began >= plan.due
        if wanted and (_sink or _worker_of) and _busy.acquire(blocking=False):
            try:
                batch, timed = _timed_fetch(fetch, fetcher, index, first=plan.fetched == 1)
            finally:
                _busy.release()
            now, seconds = time.monotonic(), sum(timed.seconds.values())
            plan.due = now + min(_PAUSE_PER_COST * (now - began - seconds), _LONGEST_PAUSE)
            plan.usual_size = timed.samples
            plan.stall = min(plan.stall, max(_STALL_FACTOR * seconds, _SHORTEST_STALL))
        else:
            batch = fetch(fetcher, index)
            seconds = time.monotonic() - began
            plan.untimed, plan.seconds = plan.untimed + 1, plan.seconds + seconds
            plan.samples += _batch_size(collates, index) or plan.usual_size
            # A short run may end before the next timed batch, which would report these.
            if seconds < plan.stall and plan.untimed <= _FIRST_BATCHES + plan.fetched // 8:
                return batch
            timed = StageTimes(_worker_of or key, False, 0, 0, 0.0, {}, {})
        if seconds >= plan.stall:  # a rare slow sample would slip between the timed batches
            plan.all_until = plan.fetched + _BATCHES_AFTER_STALL
        return (_TimedBatch if _worker_of else _deliver)(batch, plan.report(timed))

    return hook


def _timed_fetch(fetch: Function, fetcher: Any, index: Any, first: bool) -> tuple[Any, StageTimes]:
    dataset, collates = hookpoints.fetcher_parts(fetcher)
    clock, samples = _StageClock(pipeline.root_name(dataset)), 1

    def count(args: tuple[Any, ...]) -> str:
        nonlocal samples
        if collates and isinstance(args[0], list):
            samples = len(args[0])
        return COLLATE

    with Patches() as patches:
        with tolerating("finding a dataset's stages"):  # it is then timed only as a whole
            collate = getattr(fetcher, hookpoints.FETCHERS_COLLATE)
            patches.attribute(fetcher, hookpoints.FETCHERS_COLLATE, clock.timed(collate, count))
            _wrap_stages(dataset, clock, patches)
        clock.switch(clock.root)
        clock.seconds[clock.root], cpu = 0.0, time.thread_time()
        try:
            batch = fetch(fetcher, index)
        finally:
            clock.switch(clock.root)
            clock.thread, cpu = None, time.thread_time() - cpu
    key, samples = _worker_of or id(dataset), _batch_size(collates, index) or samples
    return batch, StageTimes(key, first, 1, samples, cpu, clock.seconds, clock.seconds)


def _wrap_stages(dataset: object, clock: _StageClock, patches: Patches) -> None:
    found = pipeline.stages_of(dataset)
    namers: dict[Any, Any] = {f: partial(_at_top, clock, name) for f, name in found.helpers.items()}
    namers |= {function: partial(_always, name) for function, name in found.functions.items()}
    for paths, name in ((hookpoints.READERS, "reading"), (hookpoints.DECODERS, "decoding")):
        for path, point in zip(paths, map(patching.find, paths), strict=True):
            if point and pipeline.is_plain_function(function := getattr(*point)):
                namers[function] = partial(_always, name)
            elif point:
                patches.wrap(path, partial(clock.timed, name_of=partial(_always, name)))
    for function, name_of in namers.items():
        patches.within(function, partial(clock.timed, name_of=name_of))
    for kind, names in found.objects.items():
        patches.attribute(kind, "__call__", clock.timed(kind.__call__, partial(_by_id, names)))


def _always(name: str, args: object) -> str:
    return name


def _by_id(names: dict[int, str], args: tuple[Any, ...]) -> str | None:
    return names.get(id(args[0]))


def _at_top(clock: _StageClock, name: str, args: object) -> str | None:
    """Name a helper only if the dataset calls it. Inside a transform it is the transform's time."""
    return name if clock.stage == clock.root or clock.stage.endswith(".__getitem__") else None


def _pin(pin: Function) -> Function:
    inside = threading.local()

    def hook(*args: Any, **kwargs: Any) -> Any:
        if getattr(inside, "active", False):  # it calls itself for each part of a batch
            return pin(*args, **kwargs)
        inside.active, began = True, time.perf_counter()
        inside.batches = getattr(inside, "batches", 0) + 1
        try:
            batch = pin(*args, **kwargs)
        finally:
            inside.active = False
        seconds = {PINNING: time.perf_counter() - began}
        return _deliver(batch, StageTimes(PINNED, inside.batches <= 2, 1, 0, 0.0, seconds, seconds))

    return hook


class _TimedBatch:
    def __init__(self, batch: object, timed: StageTimes) -> None:
        self._parts = batch, timed

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._parts


def _deliver(batch: Any, timed: StageTimes) -> Any:
    if sink := _sink:
        sink(timed)
    return batch


class _WorkerStart:
    """A `worker_init_fn` that installs the hooks. It is a class so that spawn can pickle it."""

    def __init__(self, users_init: Function | None, dataset: int) -> None:
        self._users_init, self._dataset, self._parent = users_init, dataset, os.getpid()

    def __call__(self, worker: int) -> None:
        global _worker_of, _busy
        if os.getpid() != self._parent:
            with tolerating("timing stages in a worker"):
                for action in on_worker_start:
                    action()
                install(Patches(), None)
                _worker_of, _busy = self._dataset, threading.Lock()
        if self._users_init:
            self._users_init(worker)


@contextmanager
def in_workers_of(loader: Any, wanted: bool = True) -> Iterator[None]:
    """Workers that start within this block time their stages."""
    settings = vars(loader)
    with Patches() as patches:
        if wanted and settings.get("num_workers") and "worker_init_fn" in settings:
            start = _WorkerStart(settings["worker_init_fn"], id(settings.get("dataset")))
            patches.item(settings, "worker_init_fn", start)
        yield
