"""A callable with all that is needed to call it again and to wait for it."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import repeat
from types import SimpleNamespace
from typing import Any

from truelap.backends import devices, jax, pytorch
from truelap.backends.backend import Backend
from truelap.backends.pytorch.team import Team
from truelap.core.checks import reject_unstarted
from truelap.introspect.lazy import is_lazy, waits_for

Setup = Callable[[], tuple[Any, ...] | None]
_THREAD_DELAYED = 150e-6  # seconds; a longer look at JAX's queue means the thread was preempted


@dataclass(frozen=True)
class Workload:
    fn: Callable[..., object]
    args: tuple[Any, ...] = ()
    setup: Setup | None = None
    cold: bool = False
    device: str | None = None
    backend: Backend = field(default_factory=Backend)
    lazy: bool = False  # whether a call can return before its work has even reached a device
    team: Team | None = None  # the ranks that make each call together
    unread: str | None = None  # the type of a result, such as a map, that works only when read

    @property
    def asynchronous(self) -> bool:
        return self.backend.asynchronous or self.lazy

    @property
    def back_to_back(self) -> bool:
        """Whether calls can follow each other with nothing in between."""
        return self.setup is None and not self.cold

    @property
    def can_batch(self) -> bool:
        """Whether several calls in a row take just the sum of their times."""
        return self.back_to_back and not self.asynchronous and not self.team

    def prepare(self) -> tuple[Any, ...]:
        """Run what comes before a call, outside the clocks. Returns the call's arguments."""
        args = self.args
        if self.setup is not None:
            args = _arguments(self.setup(), args)
            _finish_earlier_work(self.backend, args)
        if self.cold:
            self.backend.flush_cache()
        if self.team:
            self.team.line_up()
        return args

    def settle(self, result: object) -> None:
        """Wait for a lazy result, but not for the devices."""
        if self.lazy:
            _wait_for(result)

    def finish(self, result: object, returned: float) -> float:
        """Wait for all of a call's work, and return the moment at which it was done."""
        backend, finished = self.backend, returned
        if backend.asynchronous:
            backend.wait()
            finished = backend.now()
        if not self.lazy:
            return finished
        # If this thread was delayed, an empty queue does not show that the work ended earlier.
        if jax.drain_cpu_queues() or backend.now() - finished > _THREAD_DELAYED:
            finished = backend.now()
        for wait in waits_for(result):
            wait()
            backend.wait()
            finished = backend.now()
        return finished


def time_calls(workload: Workload, calls: int = 1) -> tuple[float, float]:
    """Seconds until `calls` calls in a row have returned, and until their work is done."""
    fn, now = workload.fn, workload.backend.now
    args, earlier = workload.prepare(), repeat(None, calls - 1)
    began = now()
    if args:
        for _ in earlier:
            fn(*args)
    else:  # unpacking nothing would double what an empty function reads
        for _ in earlier:
            fn()
    result = fn(*args)
    returned = now()
    return returned - began, workload.finish(result, returned) - began


def turns(backend: Backend, count: int, limit: float) -> Iterator[int]:
    """Yield 0 to `count` - 1 while another iteration fits in `limit` seconds; always yield 0."""
    began = backend.now()
    for turn in range(count):
        if turn and (backend.now() - began) * (1 + 1 / turn) > limit:
            return
        yield turn


def on_idle_devices(workload: Workload) -> Workload:
    """The workload with a backend for the devices now in use, once their earlier work is done."""
    workload.backend.close()
    backend = devices.in_use(workload.device)
    _finish_earlier_work(backend, workload.args)
    return replace(workload, backend=backend)


def first_call(workload: Workload) -> tuple[Workload, float]:
    """Time the first call, and learn from it whether results are lazy."""
    args = workload.prepare()
    backend = devices.in_use(workload.device)  # `setup` may have started a GPU
    backend.wait()
    jax_platform = jax.platform()
    began = backend.now()
    result = workload.fn(*args)
    returned = backend.now()
    reject_unstarted(result)
    # Whether JAX's queue had work is learnt only by waiting for it.
    queued = jax.drain_cpu_queues()
    workload = replace(workload, lazy=queued or is_lazy(result), unread=_unread(result))
    finished = replace(workload, backend=backend).finish(
        result, backend.now() if queued else returned
    )
    if (started := devices.in_use(workload.device)).gpus().keys() != backend.gpus().keys():
        started.wait()
        finished = backend.now()
    if not workload.lazy and jax_platform is None and jax.platform() == "cpu":
        # Looking at JAX's queue for the first time takes so long that it may have emptied.
        workload, _ = first_call(workload)
    return workload, finished - began


def _unread(result: object) -> str | None:
    kind = type(result)
    return kind.__name__ if kind in (map, filter, zip) or kind.__module__ == "itertools" else None


def _wait_for(value: object) -> None:
    jax.drain_cpu_queues()
    for wait in waits_for(value):
        wait()


def _finish_earlier_work(backend: Backend, args: tuple[Any, ...]) -> None:
    # Inside an object only JAX arrays are waited for, so a future is left for the call itself.
    if jax.platform():
        _wait_for(SimpleNamespace(args=args))
    backend.wait()


def _arguments(prepared: object, given: tuple[Any, ...]) -> tuple[Any, ...]:
    if prepared is None:
        return given
    if not isinstance(prepared, tuple):
        raise TypeError(
            "setup must return the call's arguments as a tuple, such as (x,), or None, "
            f"not {type(prepared).__name__}"
        )
    if given:
        raise TypeError("arguments were both passed and returned by setup; give them once")
    return prepared


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restore the global random state, so that the varying number of calls cannot affect it."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            restore.callback(numpy.set_state, numpy.get_state(legacy=False))
        restore.callback(pytorch.save_random_state())
        yield
