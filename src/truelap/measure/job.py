"""A callable with all that is needed to call it again and to wait for it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

from truelap.backends import devices, jax
from truelap.backends.base import Backend
from truelap.measure.callables import reject_unstarted

Setup = Callable[[], tuple[Any, ...] | None]


def _nothing_to_wait_for(result: object) -> None:
    pass


@dataclass(frozen=True)
class Job:
    fn: Callable[..., object]
    args: tuple[Any, ...] = ()
    setup: Setup | None = None
    cold: bool = False
    device: str | None = None
    backend: Backend = field(default_factory=Backend)
    settle: Callable[[Any], object] = _nothing_to_wait_for
    """Waits for a lazy result, whose work may not have reached any device yet."""

    @property
    def asynchronous(self) -> bool:
        return self.backend.asynchronous or self.settle is not _nothing_to_wait_for

    @property
    def back_to_back(self) -> bool:
        """Whether calls can follow each other with nothing in between."""
        return self.setup is None and not self.cold

    def prepare(self) -> tuple[Any, ...]:
        """All that comes before a call, outside the clocks. Returns the call's arguments."""
        args = self.args
        if self.setup is not None:
            args = _arguments(self.setup(), args)
            _finish_earlier_work(self.backend, args)
        if self.cold:
            self.backend.flush_cache()
        return args


def time_calls(job: Job, calls: int = 1) -> tuple[float, float]:
    """Seconds until `calls` calls in a row have returned, and until their work is done."""
    fn, now, asynchronous, settle = job.fn, job.backend.now, job.asynchronous, job.settle
    args, earlier = job.prepare(), repeat(None, calls - 1)
    began = now()
    if args:
        for _ in earlier:
            fn(*args)
    else:  # unpacking nothing would double what an empty function reads
        for _ in earlier:
            fn()
    result = fn(*args)
    returned = finished = now()
    if asynchronous:
        settle(result)
        job.backend.wait()
        finished = now()
    return returned - began, finished - began


def turns(backend: Backend, count: int, limit: float) -> Iterator[int]:
    """Count up to `count` while another turn fits in `limit` seconds; always at least once."""
    began = backend.now()
    for turn in range(count):
        if turn and (backend.now() - began) * (1 + 1 / turn) > limit:
            return
        yield turn


def on_idle_devices(job: Job) -> Job:
    """The job on the devices that are in use by now, with their earlier work finished."""
    job.backend.close()
    backend = devices.in_use(job.device)
    _finish_earlier_work(backend, job.args)
    return replace(job, backend=backend)


def first_call(job: Job) -> tuple[Job, float]:
    """Time the first call, and learn from it what later ones have to wait for."""
    args = job.prepare()
    backend = devices.in_use(job.device)  # `setup` may have started a GPU
    backend.wait()
    jax_was_running = jax.runs_on_cpu()
    began = backend.now()
    result = job.fn(*args)
    finished = backend.now()
    reject_unstarted(result)
    settle = _settle_first(result)
    if settle is not _nothing_to_wait_for or backend.asynchronous:
        backend.wait()
        finished = backend.now()
    if (started := devices.in_use(job.device)).gpus().keys() != backend.gpus().keys():
        started.wait()
        finished = backend.now()
    if settle is _nothing_to_wait_for and jax.runs_on_cpu() and not jax_was_running:
        # Looking at JAX's queue for the first time takes so long that it may have emptied.
        return first_call(job)[0], finished - began
    return replace(job, settle=settle), finished - began


def _settle_first(result: object) -> Callable[[Any], object]:
    """Wait for a result in whichever way it needs, and return that way."""
    if isinstance(result, Future):
        _wait_for_future(result)
        return _wait_for_future
    has_arrays = jax.wait_for_arrays(result)
    if jax.drain_cpu_queue():
        return _drain_jax
    return jax.wait_for_arrays if has_arrays else _nothing_to_wait_for


def _wait_for_future(future: object) -> None:
    if isinstance(future, Future):
        jax.wait_for_arrays(future.result())


def _drain_jax(result: object) -> None:
    jax.wait_for_arrays(result)
    jax.drain_cpu_queue()


def _finish_earlier_work(backend: Backend, args: tuple[Any, ...]) -> None:
    jax.wait_for_arrays(args)
    jax.drain_cpu_queue()
    backend.wait()


def _arguments(prepared: object, given: tuple[Any, ...]) -> tuple[Any, ...]:
    if prepared is None:
        return given
    if not isinstance(prepared, tuple):
        raise TypeError(
            "setup must return the call's arguments as a tuple, such as (x,), or None, "
            f"not a {type(prepared).__name__}"
        )
    if given:
        raise TypeError("the arguments come both from setup and from the call; give them once")
    return prepared
