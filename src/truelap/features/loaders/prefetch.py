"""`prefetch`: batches read ahead on a thread, and copied to a GPU while it computes."""

import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, Generic, TypeVar

from truelap.backends.pytorch import modes
from truelap.features.loaders.batch_copier import BatchCopier
from truelap.watching import lap
from truelap.watching.journal import DATA

_Batch = TypeVar("_Batch")
_END = object()
_POLL = 2e-4  # seconds between checks that the GPU has finished with a batch; far below a step
_STOP_TIMEOUT = 1.0  # seconds to wait for a busy source on leaving the loop, which must not hang


class prefetch(Generic[_Batch]):
    """Iterate over `source`'s batches on `device`, with up to `depth` read and copied ahead."""

    def __init__(self, source: Iterable[_Batch], device: object, depth: int = 2) -> None:
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"source must be iterable, not {type(source).__name__}")
        if isinstance(depth, bool) or not isinstance(depth, Integral):
            raise TypeError(f"depth must be a whole number, not {depth!r}")
        if depth < 1:
            raise ValueError(f"depth must be 1 or more, not {depth}")
        self._source: Any = source
        self._depth: int = int(depth)
        self._copier: BatchCopier = BatchCopier(device, source)
        self._last: _Reader | None = None

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return bool(len(self)) if hasattr(self._source, "__len__") else True

    def __iter__(self) -> Iterator[_Batch]:
        if self._last and self._last.stopped:
            self._last.wait(None)  # its thread may still be in an iterator that the source reuses
        self._last = _Reader(iter(self._source), self._copier, self._depth)
        return _Batches(self._last)

    def __getattr__(self, name: str) -> Any:
        """The source's attributes, so that `.dataset` and `.sampler.set_epoch` still work."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)


class _Batches(Iterator[Any]):
    """The loop's iterator. Its reader does not refer back to it, so dropping it stops reading."""

    def __init__(self, reader: "_Reader") -> None:
        self._reader, self.batches = reader, reader.batches
        self._finalizer = weakref.finalize(self, reader.stop)
        self.batches_given = 0

    def close(self) -> None:
        self.batches = None
        self._finalizer()

    def __next__(self) -> Any:
        recorder, outer, exhausted = lap.recorder, None, False
        if recorder and recorder.thread == threading.get_ident() and recorder.phase != DATA:
            outer = recorder.begin_fetch(self, sys._getframe(1))
        self.batches_given += 1
        try:
            return self._reader.take()
        except StopIteration:
            exhausted = True
            raise
        finally:
            if outer is not None:
                recorder.end_fetch(self, outer, exhausted, sys._getframe(1))
            if self._reader.stopped:
                self.close()


class _Reader:
    """Reads and copies one epoch's batches on a thread."""

    def __init__(self, batches: Iterator[Any], copier: BatchCopier, depth: int) -> None:
        self.batches: Iterator[Any] | None = batches
        self.stopped = False
        self._copier, self._depth = copier, depth
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._free_slots: queue.SimpleQueue[Callable[[], bool] | None] = queue.SimpleQueue()
        self._in_use: deque[Callable[[], bool]] = deque()
        self._thread: threading.Thread | None = None

    def take(self) -> Any:
        if self.stopped:
            raise StopIteration
        if self._thread is None:
            self._start()
        copied, error = self._ready.get()
        if copied is _END:
            self.stop()
            try:
                raise error or StopIteration
            finally:
                del error  # or a cycle keeps GPU objects, and a forked worker aborts freeing them
        self._free_slots.put(self._copier.hand_over(copied))
        return copied.batch

    def _start(self) -> None:
        # A DataLoader shuffles at the first fetch. On this thread, its random draws stay in order.
        if not self._read_one():
            return
        for _ in range(self._depth - 1):
            self._free_slots.put(None)
        args = modes.of_this_thread(), self._copier.callers_stream()
        self._thread = threading.Thread(
            target=self._read, args=args, name="truelap-prefetch", daemon=True
        )
        self._thread.start()

    def _read(self, callers_modes: Callable[[], Any], stream: Any) -> None:
        with callers_modes(), stream:
            while self._wait_for_free_slot() and self._read_one():
                pass

    def _wait_for_free_slot(self) -> bool:
        """Wait for the loop, and for the GPU: it may lag, and its pending batches hold memory."""
        if done := self._free_slots.get():
            self._in_use.append(done)
        if len(self._in_use) > 1:
            done = self._in_use.popleft()
            while not self.stopped and not done():
                time.sleep(_POLL)
        return not self.stopped

    def _read_one(self) -> bool:
        try:
            self._ready.put(
                (self._copier.copy(next(iter(()) if self.batches is None else self.batches)), None)
            )
        except BaseException as error:
            self._ready.put((_END, None if isinstance(error, StopIteration) else error))
            return False
        return True

    def stop(self) -> None:
        self.stopped = True
        self._free_slots.put(None)
        self.wait(_STOP_TIMEOUT)
        self.batches, self._ready = None, queue.SimpleQueue()
        self._in_use.clear()

    def wait(self, timeout: float | None) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout)
