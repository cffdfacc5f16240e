"""Copying a batch to a device on a side stream, safe against either end reusing its memory."""

import copy
import time
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from truelap.backends import devices
from truelap.introspect.objects import arrays_in

_POLL = 1e-4


class Copied(NamedTuple):
    batch: Any
    tensors: list[Any]
    done: Any
    """The side stream's event, if there is one."""


class Copier:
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

        batch = _mapped(batch, move, self._torch.Tensor)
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


def _mapped(value: Any, move: Callable[[Any], Any], tensor: type) -> Any:
    def inner(part: Any) -> Any:
        return _mapped(part, move, tensor)

    if isinstance(value, (str, bytes, int, float, type)) or value is None:
        return value
    if isinstance(value, Mapping):
        parts = {key: inner(part) for key, part in value.items()}
        if not isinstance(value, MutableMapping):
            return parts
        made = copy.copy(value)
        made.update(parts)
        return made
    if isinstance(value, tensor) or callable(getattr(value, "to", None)):
        return move(value)
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([inner(part) for part in value])
    if is_dataclass(value) or isinstance(value, SimpleNamespace):
        record = copy.copy(value)
        for name in [f.name for f in fields(value)] if is_dataclass(value) else vars(value):
            object.__setattr__(record, name, inner(getattr(value, name)))
        return record
    return move(value)
