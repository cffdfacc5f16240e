"""The objects in a JSON file of any size, one at a time. The file may be packed, or cut short."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from truelap.core.log import progress_bar

LARGEST = 8 << 30  # bytes, unpacked; reading needs up to a third as much memory
_LONGEST_GAP = 64 << 20  # bytes without an event; all else in a trace takes a few MB at most
_CHUNK = 1 << 18  # bytes that the parser asks for at a time
_BETWEEN_UPDATES = 8 << 20  # bytes, for the progress bar
# The profiler writes some names without escaping them, and JSON allows no control characters.
_SPACES_FOR_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
_PROFILERS_OWN = re.compile(
    rb'(?<!\\)"(deviceProperties"\s*:|cat"\s*:\s*"(cpu_op|cuda_runtime|Operator)")'
)

Object = dict[str, Any]


class NotATrace(ValueError):
    """A file holds something other than a trace with events, as a folder's other files do."""


def has_traces_suffix(name: str) -> bool:
    return name.lower().endswith((".json", ".gz"))


def looks_like_a_trace(path: Path) -> bool:
    """Whether a file begins as those of torch.profiler do."""
    with suppress(OSError, EOFError, zlib.error):
        if path.is_file():  # a pipe can be read only once
            with open(path, "rb") as file:
                chunks = iter(partial(_opened(file).read1, _CHUNK), b"")
                for chunk in islice(chunks, 2):
                    if b'"schema_version"' in chunk:  # a saved result, whose rows have any names
                        return False
                    if _PROFILERS_OWN.search(chunk):
                        return True
    return False


def _opened(file: io.BufferedReader) -> io.BufferedIOBase:
    """It goes by the content, as browsers unpack a file and leave its name."""
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


class _Unpacked(io.RawIOBase):
    """A file's bytes up to the place where they are damaged, within the limits on their number."""

    def __init__(self, file: io.BufferedReader, events: Callable[[], int]) -> None:
        self._events, self._events_so_far = events, 0
        self.name, self._file, self._source = file.name, file, _opened(file)
        self._size, self._count, self._last_event = os.fstat(file.fileno()).st_size, 0, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if (events := self._events()) > self._events_so_far:
            self._events_so_far, self._last_event = events, self._count
        if self._count > LARGEST:
            raise ValueError(
                f"it unpacks to over {LARGEST >> 30} GiB, the most that truelap reads; "
                "record fewer steps, or leave out with_stack"
            )
        if self._count - self._last_event > _LONGEST_GAP:
            raise NotATrace(f"it unpacks to over {_LONGEST_GAP >> 20} MiB without an event")
        try:
            chunk = self._source.read1(size)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            return b""  # the parser then finds the text cut short
        if self._size and self._count % _BETWEEN_UPDATES + len(chunk) >= _BETWEEN_UPDATES:
            progress_bar("reading", self._file.tell() / self._size)
        self._count += len(chunk)
        return chunk.translate(_SPACES_FOR_CONTROLS)


def parse(path: Path, take: Callable[[Object], Object | None], events: Callable[[], int]) -> bool:
    """Give `take` each object as it ends, and keep only what that returns in its place.

    `events` counts those that it has taken. Returns whether the file was whole.
    """
    import rapidjson

    class Decoder(rapidjson.Decoder):
        end_object = staticmethod(take)

    numbers = rapidjson.NM_NATIVE | rapidjson.NM_NAN
    decode = Decoder(number_mode=numbers, parse_mode=rapidjson.PM_TRAILING_COMMAS)
    with open(path, "rb") as file:
        source = _Unpacked(file, events)
        text = io.TextIOWrapper(source, "utf-8-sig", errors="replace", newline="")
        try:
            decode(text, chunk_size=_CHUNK)
        except (rapidjson.JSONDecodeError, RecursionError):
            return False
    return True
