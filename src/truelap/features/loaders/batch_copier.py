"""Copying a batch to a device on a side stream, even if the source or the loop reuses memory."""

import copy
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

from truelap.backends import devices
from truelap.introspect.objects import PLAIN, arrays_in, is_data, is_record, parts, rebuilt

_POLL = 1e-4  # seconds between checks on a copy; short, since the next batch waits for it


class Copied(NamedTuple):
    batch: Any
    tensors: list[Any]  # those that the side stream allocated
    done: Any  # the side stream's event after the copies; None on a device without streams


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
        self._is_list = type(source) in (list, tuple)
        # Any other source may overwrite its last batch with the next one.
        self._never_reuses = isinstance(source, torch.utils.data.DataLoader) and (
            source.num_workers > 0 or source.collate_fn is torch.utils.data.default_collate
        )

    def callers_stream(self) -> AbstractContextManager[object]:
        """The caller's stream, for the reading thread, to keep a source's GPU work in order."""
        if not self._streams:
            return nullcontext()
        context: AbstractContextManager[object] = self._streams.stream(self._current_stream())
        return context

    def copy(self, batch: Any) -> Copied:
        tensors: list[Any] = []
        uses_source_memory = False

        def move(value: Any) -> Any:
            nonlocal uses_source_memory
            if not isinstance(value, self._torch.Tensor):
                return self._move_object(value, tensors)
            if not self._streams or value.device.type != "cpu":
                return value.to(self._device, copy=not self._never_reuses)
            pinnable = value.layout is self._torch.strided and not value.is_nested
            staged = value.pin_memory() if pinnable else value
            uses_source_memory |= staged is value
            with self._streams.stream(_side_stream(self._streams, self._device)):
                moved = staged.to(self._device, non_blocking=True)
            if not pinnable:
                _side_stream(self._streams, self._device).synchronize()
                return moved.clone()  # into memory of the caller's stream
            tensors.append(moved)
            return moved

        batch = _map_leaves(batch, move)
        if not self._streams:
            return Copied(batch, [], None)
        done = _side_stream(self._streams, self._device).record_event()
        may_be_overwritten = uses_source_memory and not (self._never_reuses or self._is_list)
        while may_be_overwritten and not done.query():
            time.sleep(_POLL)
        return Copied(batch, tensors, done)

    def _move_object(self, value: Any, tensors: list[Any]) -> Any:
        if not callable(getattr(value, "to", None)):
            is_array = type(value).__module__ == "numpy" and hasattr(value, "copy")
            return value.copy() if is_array and not self._never_reuses else value
        own = value if self._never_reuses else copy.deepcopy(value)
        if not self._streams:
            return own if (moved := own.to(self._device)) is None else moved
        side = _side_stream(self._streams, self._device)
        if any(getattr(part, "device", None) == self._device for part in arrays_in(own)):
            side.wait_stream(self._current_stream())
        with self._streams.stream(side):
            moved = own.to(self._device)
        moved = own if moved is None else moved
        tensors += (t for t in arrays_in(moved) if getattr(t, "device", None) == self._device)
        return moved

    def hand_over(self, copied: Copied) -> Callable[[], bool] | None:
        """Make the caller's stream wait for the copy; return a test that it is past that point."""
        if copied.done is None:
            return None
        stream = self._current_stream()
        stream.wait_event(copied.done)
        for tensor in copied.tensors:
            tensor.record_stream(stream)  # or a later copy could reuse its memory too soon
        copied.done.record(stream)
        query: Callable[[], bool] = copied.done.query
        return query

    def _current_stream(self) -> Any:
        assert self._streams
        return self._streams.current_stream(self._device.index)


@cache
def _side_stream(streams: Any, device: Any) -> Any:
    """A device's one copy stream, reused because the allocator keeps a pool for each stream."""
    return streams.Stream(device)


def _map_leaves(value: Any, move: Callable[[Any], Any]) -> Any:
    """`value` with `move` applied to its leaves. An object with a `to` method is one leaf."""
    if type(value) in PLAIN or isinstance(value, type):
        return value
    moves_itself = not isinstance(value, Mapping) and callable(getattr(value, "to", None))
    if moves_itself or not is_data(value):
        return move(value)
    return rebuilt(value, [(key, _map_leaves(part, move)) for key, part in parts(value, is_record)])
