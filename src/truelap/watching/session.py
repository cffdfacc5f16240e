"""Switching watching on and off in one process."""

import math
import os
import time
from collections.abc import Callable
from contextlib import closing

from truelap.backends import pytorch
from truelap.backends.cuda import probe
from truelap.backends.pytorch import hookpoints
from truelap.core.log import tolerating
from truelap.introspect.imports import when_imported
from truelap.introspect.overheads import COMPILING, OverheadHooks
from truelap.introspect.patching import Patches
from truelap.system import cpu, environment
from truelap.watching import lap
from truelap.watching.hooks import (
    collectives,
    loader_stages,
    model_calls,
    optimizers,
    training_loop,
)
from truelap.watching.journal import EVALUATION, TRAINING, Entry, Write
from truelap.watching.line_sampler import LineSampler
from truelap.watching.recorder import Recorder
from truelap.watching.step_clock import fail_safe

current: "Session | None" = None


class Session:
    def __init__(
        self,
        write: Write,
        limit: int = 0,
        on_limit: Callable[[], object] | None = None,
        find_probe: Callable[[int | None], probe.Probe | None] | None = None,
    ) -> None:
        """`truelap run` gives `on_limit`, which a hook calls once `limit` steps have ended."""
        global current
        # A `watch` in the script may replace the session of `truelap run`, which shares its steps.
        self.replaceable = on_limit is not None
        if outer := current:
            outer.stop()
            if not outer.recorder.counts[TRAINING]:
                write = _both(write, outer.recorder.journal.write)
        self._limit, self._on_limit = limit, on_limit
        self._patches = Patches()
        self._sampler: LineSampler | None = None
        self.recorder: Recorder = Recorder(write, find_probe or probe.find, self._on_step)
        self.fail = self.recorder.fail
        self._overheads = OverheadHooks(self._note_overhead, self.recorder.now, self._patches)
        current, lap.recorder = self, self.recorder
        self._patches.callback(when_imported("torch", self._install))

    @fail_safe
    def _install(self) -> None:
        training_loop.install(self.recorder, self._patches)
        self._overheads.before_compiling = model_calls.install(self.recorder, self._patches)
        optimizers.install(self.recorder, self._patches)
        collectives.install(self.recorder, self._patches)
        self.recorder.note_group()

    @fail_safe
    def _note_overhead(self, cause: str, seconds: float, count: int) -> None:
        self.recorder.note_overhead(cause, seconds, count)
        if cause == COMPILING and count:
            self.recorder.journal.facts.failed_guard = self._overheads.guards.usual

    def _on_step(self, steps: int) -> float:
        recorder = self.recorder
        if self._sampler is None:
            self._sampler = LineSampler(recorder)
            recorder.journal.facts.first_step_at = time.monotonic()
        if steps == 1:
            self._describe()
        if self._on_limit and 0 < self._limit <= steps and self._counts_towards_limit():
            self.stop()
            self._on_limit()
        return 1 if not steps else self._limit or math.inf

    def _counts_towards_limit(self) -> bool:
        """Whether --steps applies to these steps. Validation before training must not count."""
        kind = self.recorder.main
        counts = kind == TRAINING or (kind == EVALUATION and not hookpoints.has_optimizer())
        self.recorder.journal.facts.ignored_step_limit = not counts
        return counts

    @fail_safe
    def _describe(self) -> None:
        facts = self.recorder.journal.facts
        facts.environment = environment.describe({})
        facts.cores = cpu.cores()
        facts.cpus = tuple(sorted(getattr(os, "sched_getaffinity", lambda _: ())(0)))
        facts.threads = pytorch.thread_count()
        self.recorder.note_group()

    def stop(self) -> None:
        global current
        if current is not self:
            return
        current = lap.recorder = None
        try:
            if self._sampler:
                self._sampler.stop()
            if any(self.recorder.counts.values()):
                self._describe()
            self.recorder.finish()
            self._note_bandwidth()
        finally:
            self.recorder.vitals.reader.close()
            self._patches.close()

    @fail_safe
    def _note_bandwidth(self) -> None:
        """After generation, as the yardstick for decoding. It is measured once for each GPU."""
        facts = self.recorder.journal.facts
        if facts.bytes_for_a_token and (gpu := next(iter(facts.gpus or ()), None)):
            from truelap.backends import devices  # only now, so that a script starts sooner

            with (
                tolerating("measuring the GPU's memory bandwidth"),
                closing(devices.in_use()) as own,
            ):
                facts.bandwidth = own.ceilings(gpu).memory

    def abandon(self) -> None:
        """Drop the watch in a child process, which must not touch its parent's GPU or sampler."""
        global current
        current = lap.recorder = self.recorder.thread = None
        self.recorder.gpu = self.recorder.windows = None
        with tolerating("removing the hooks in a new process"):
            if self._sampler:
                self._sampler.restore_switching()
            self._patches.close()


def _both(first: Write, second: Write) -> Write:
    def write(entry: Entry) -> None:
        first(entry)
        second(entry)

    return write


def _abandon() -> None:
    if current:
        current.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
loader_stages.on_worker_start.append(_abandon)
