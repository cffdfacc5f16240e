"""Copying a batch to a device on a side stream, safe against either end reusing its memory."""

import copy
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

from truelap.backends import devices
from truelap.introspect.objects import CONTAINERS, PLAIN, arrays_in, is_record, parts, rebuilt

_POLL = 1e-4


class Copied(NamedTuple):
    batch: Any
    tensors: list[Any]
    done: Any
    """The side stream's event, if there is one."""


class BatchCopier:
    def __init__(self, device: object, source: object) -> None:
        import torch

        if device is None:
            raise ValueError("device should look like 'cpu', 'cuda' or 'cuda:1', not None")
        self._torch, self._device = torch, torch.device(devices.resolve(device))
        module = torch.get_device_module(self._device)
        self._streams = None if self._device.type in ("cpu", "mps") else module
        if self._streams and self._device.index is None:
            self._device = torch.device(self._device.type, module.current_device())
        self._stored = type(source) in (list, tuple)
        # Any other source may write its next batch over the last.
        self._fresh = isinstance(source, torch.utils.data.DataLoader) and (
            source.num_workers > 0 or source.collate_fn is torch.utils.data.default_collate
        )

    def callers_stream(self) -> AbstractContextManager[object]:
        """For the reading thread, so that a source which uses the GPU does so in order."""
        if not self._streams:
            return nullcontext()
        context: AbstractContextManager[object] = self._streams.stream(self._current())
        return context

    def copy(self, batch: Any) -> Copied:
        tensors: list[Any] = []
        borrowed = False

        def move(value: Any) -> Any:
            nonlocal borrowed
            if not isinstance(value, self._torch.Tensor):
                return self._move_object(value, tensors)
            if not self._streams or value.device.type != "cpu":
                return value.to(self._device, copy=not self._fresh)
            pinnable = value.layout is self._torch.strided and not value.is_nested
            staged = value.pin_memory() if pinnable else value
            borrowed |= staged is value
            with self._streams.stream(_side_stream(self._streams, self._device)):
                moved = staged.to(self._device, non_blocking=True)
            if not pinnable:
                _side_stream(self._streams, self._device).synchronize()
                return moved.clone()  # into memory of the caller's stream
            tensors.append(moved)
            return moved

        batch = _mapped(batch, move)
        if not self._streams:
            return Copied(batch, [], None)
        done = _side_stream(self._streams, self._device).record_event()
        while borrowed and not (self._fresh or self._stored) and not done.query():
            time.sleep(_POLL)
        return Copied(batch, tensors, done)

    def _move_object(self, value: Any, tensors: list[Any]) -> Any:
        if not callable(getattr(value, "to", None)):
            is_array = type(value).__module__ == "numpy" and hasattr(value, "copy")
            return value.copy() if is_array and not self._fresh else value
        own = value if self._fresh else copy.deepcopy(value)
        if not self._streams:
            return own if (moved := own.to(self._device)) is None else moved
        side = _side_stream(self._streams, self._device)
        if any(getattr(part, "device", None) == self._device for part in arrays_in(own)):
            side.wait_stream(self._current())
        with self._streams.stream(side):
            moved = own.to(self._device)
        moved = own if moved is None else moved
        tensors += (t for t in arrays_in(moved) if getattr(t, "device", None) == self._device)
        return moved

    def hand_over(self, copied: Copied) -> Callable[[], bool] | None:
        """Returns what tells whether the GPU has finished with the batches before this one."""
        if copied.done is None:
            return None
        stream = self._current()
        stream.wait_event(copied.done)
        for tensor in copied.tensors:
            tensor.record_stream(stream)  # or the next copy could take its memory too soon
        copied.done.record(stream)
        query: Callable[[], bool] = copied.done.query
        return query

    def _current(self) -> Any:
        assert self._streams
        return self._streams.current_stream(self._device.index)


@cache
def _side_stream(streams: Any, device: Any) -> Any:
    """Always the same one, because the allocator keeps a pool for each stream."""
    return streams.Stream(device)


def _mapped(value: Any, move: Callable[[Any], Any]) -> Any:
    """`value` with `move` applied to its leaves. An object with a `to` method is one leaf."""
    if type(value) in PLAIN or isinstance(value, type):
        return value
    moves_itself = callable(getattr(value, "to", None)) and not isinstance(value, Mapping)
    if moves_itself or not (isinstance(value, CONTAINERS) or is_record(value)):
        return move(value)
    return rebuilt(value, [(key, _mapped(part, move)) for key, part in parts(value, is_record)])
