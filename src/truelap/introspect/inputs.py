"""Noticing that calls change their inputs, without launching a kernel or copying much."""

import ctypes
import io
import sys
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from operator import length_hint
from types import BuiltinMethodType, GeneratorType
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.backends.cuda import driver
from truelap.core.log import tolerating
from truelap.introspect.objects import CONTAINERS, nothing_else, parts

# Each input is only sampled, within these limits, so that checking a large one stays quick.
_MOST_ITEMS = 2048  # container items, shared out among nested containers
_MOST_GPU_ARRAYS = 16  # arrays; reading each takes blocking copies to the host
_DEEPEST = 6  # levels of containers; it also ends the search in one that holds itself
_MOST_ELEMENTS = 1 << 16  # of a NumPy array or a byte array, evenly spaced
_WINDOWS = 4  # evenly spaced pieces of a tensor's memory, from its start to its end
_WINDOW_BYTES = 4096  # in each piece

NamedInputs = Callable[[], Mapping[str, object]]


def inputs_of(fn: object, args: tuple[Any, ...]) -> dict[str, object]:
    named: dict[str, object] = {}
    if isinstance(fn, partial):
        named |= {f"argument {k}": value for k, value in fn.keywords.items() if k != "out"}
        args = (*fn.args, *args)
        fn = fn.func
    if isinstance(fn, BuiltinMethodType):  # such as `data.sort`
        named[f"the object of {fn.__name__}()"] = fn.__self__
    return named | {f"argument {i}": value for i, value in enumerate(args, 1)}


def require_on_host(inputs: Mapping[str, object]) -> None:
    for name, value in inputs.items():
        memory = arrays.memory(value)
        if memory and memory[0] != "cpu":
            raise ValueError(f"device='cpu' does not wait for a GPU, but {name} is on one")


class InputWatch:
    """Lists in `changed` the inputs whose content differs from one `look` to the next."""

    def __init__(self, inputs: NamedInputs) -> None:
        self._inputs = inputs
        self._last = self._fingerprints()
        self._first_look = True
        self.changed: list[str] = []

    def look(self) -> None:
        earlier, self._last = self._last, self._fingerprints()
        for name, (on_host, on_gpu) in earlier.items():
            now_on_host, now_on_gpu = self._last.get(name, (None, None))
            # GPU memory that only the first call changes is taken for a kernel's output buffer.
            changed = on_host != now_on_host or (on_gpu != now_on_gpu and not self._first_look)
            if changed and name not in self.changed:
                self.changed.append(name)
        self._first_look = False

    def _fingerprints(self) -> dict[str, tuple[object, list[int]]]:
        fingerprints = {}
        for name, value in self._inputs().items():
            on_gpu: list[int] = []
            # Reading runs the input's own code, whose failure is no reason to fail the timing.
            with tolerating(f"checking whether {name} changes"):
                fingerprints[name] = _fingerprint(value, _MOST_ITEMS, _DEEPEST, on_gpu), on_gpu
        return fingerprints


def _fingerprint(value: Any, items: int, depth: int, on_gpu: list[int]) -> object:
    """A value that differs when the content does. Large inputs are sampled."""
    if isinstance(value, (float, complex)):
        return repr(value)  # NaN would differ from itself
    if isinstance(value, (int, str, bytes)):
        return value
    if isinstance(value, CONTAINERS):
        step = len(value) // items + 1
        share = max(2, items * step // (len(value) + 1))
        inner = partial(_fingerprint, items=share, depth=depth - 1, on_gpu=on_gpu)
        chosen = parts(value, nothing_else, step) if depth else ()
        return len(value), [(inner(key), inner(part)) for key, part in chosen]
    if isinstance(value, (bytearray, array)):
        return len(value), zlib.crc32(value[:: len(value) // _MOST_ELEMENTS + 1])
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        elements = numpy.asarray(value).flat[:: value.size // _MOST_ELEMENTS + 1]
        return value.shape, zlib.crc32(elements.tobytes())
    if isinstance(value, GeneratorType):
        return value.gi_frame and value.gi_frame.f_lasti
    if isinstance(value, io.IOBase):
        return value.seekable() and value.tell()
    if isinstance(value, Iterator):
        return length_hint(value)
    version = pytorch.is_tensor(value) and pytorch.version(value)
    return version, _checksum(arrays.memory(value), on_gpu)


def _checksum(memory: tuple[str, int, int] | None, on_gpu: list[int]) -> int | None:
    """The checksum of host memory. For GPU memory it is appended to `on_gpu`, and not returned."""
    if memory is None:
        return None
    kind, address, length = memory
    if kind == "cpu":
        return _sampled_crc(ctypes.string_at, address, length)
    if kind == "cuda" and len(on_gpu) < _MOST_GPU_ARRAYS and (contexts := driver.active_contexts()):
        with suppress(driver.CudaError), contexts[0]:
            on_gpu.append(_sampled_crc(driver.read, address, length))
    return None


def _sampled_crc(read: Callable[[int, int], bytes], address: int, length: int) -> int:
    if length <= _WINDOWS * _WINDOW_BYTES:
        return zlib.crc32(read(address, length))
    starts = (address + i * (length - _WINDOW_BYTES) // (_WINDOWS - 1) for i in range(_WINDOWS))
    return zlib.crc32(b"".join(read(start, _WINDOW_BYTES) for start in starts))
