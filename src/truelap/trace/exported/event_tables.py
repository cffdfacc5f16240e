"""The events of a torch.profiler file that matter, in tables that take 32 bytes for each."""

import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from marshal import dumps  # the quickest way to make a key of nested lists
from pathlib import Path
from typing import Any

import numpy as np

from truelap.trace.exported import header, stream
from truelap.trace.exported.columns import ROW, Column, Rows
from truelap.trace.exported.stream import NotATrace, Object
from truelap.trace.exported.vocabulary import (
    OF_A_LAUNCH,
    Kind,
    in_python,
    on_host,
    signature,
    work_label,
)


@dataclass(frozen=True)
class Events:
    tables: dict[Kind, Rows]  # times are seconds from the first event
    labels: list[Any]
    header: header.Header
    began: float | None  # the first event, in seconds since 1970 by the recording node's clock
    is_whole: bool
    has_stacks: bool
    malformed: int  # events that were left out

    def by_label(self, kind: type, value: Callable[[Any], object], dtype: type = bool) -> Column:
        """A value for each label of one class, and zero for the others."""
        return np.array([isinstance(each, kind) and value(each) for each in self.labels], dtype)


_PACKED = struct.Struct("=ddiiq").pack  # as a ROW
_MOST_MALFORMED = 0.01  # share of the events; with more, the file counts as damaged
_LATEST = 1e17  # microseconds; a later time or a longer event is no real one
# The second name of each pair is that of files from before 2023.
_OPERATORS = {"cpu_op", "Operator", "user_annotation"}
_CALLS = {"cuda_runtime", "Runtime", "cuda_driver"}
_WORK = {"kernel": "kernel", "Kernel": "kernel", "gpu_memcpy": "copy", "Memcpy": "copy"}
_WORK |= {"gpu_memset": "memset", "Memset": "memset"}
_NO_ARGUMENTS: Object = {}
# An enumeration's members are slow to look up.
_OPERATOR, _STEP, _NODE, _CALL = Kind.OPERATOR, Kind.STEP, Kind.NODE, Kind.CALL


def read(path: Path) -> Events:
    """Raises ValueError, with the cause, if the file holds nothing to profile."""
    collector = _EventCollector(facts := header.HeaderCollector())
    is_whole = stream.parse(path, collector.take, lambda: collector.count)
    is_whole &= collector.malformed <= _MOST_MALFORMED * collector.count
    tables, first = collector.tables()
    if not any(len(tables[kind]) for kind in (Kind.OPERATOR, Kind.WORK, Kind.MODULE, Kind.STEP)):
        raise NotATrace(facts.why_no_events(is_whole, collector.count))
    described = facts.header()
    began = None if described.epoch is None else described.epoch + first * 1e-6
    malformed = collector.malformed
    return Events(
        tables, collector.labels, described, began, is_whole, collector.has_stacks, malformed
    )


class _EventCollector:
    """Its methods run for each of millions of events, so they look up what they can."""

    def __init__(self, facts: header.HeaderCollector) -> None:
        self._facts = facts
        self.labels: list[Any] = []
        self.count = self.malformed = 0
        self.has_stacks = False
        self._rows = defaultdict[Kind, bytearray](bytearray)
        self._indexes: dict[Hashable, int] = {}  # into `labels`
        self._threads: dict[object, int] = {}

    def take(self, found: Object) -> Object | None:
        """Events are kept only in the tables."""
        if "ph" not in found:  # its phase, which every event has
            if "External id" not in found:  # as the arguments of most events do
                self._facts.add(found)
            return found
        self.count += 1
        if found["ph"] != "X":  # only those have a length
            return None
        try:
            category = found.get("cat")
            if category in _OPERATORS:
                self._add_range(found, category)
            elif category == "python_function":
                self.has_stacks = True
                if found["name"][:1] != "<" and (meaning := in_python(found["name"])):
                    self._keep(found, meaning[0], self._index(meaning[1]))
            elif category in _CALLS:
                number = found.get("args", _NO_ARGUMENTS).get("correlation", -1)
                self._keep(found, _CALL, self._index(sys.intern(found["name"])), number)
            elif category in _WORK:
                self._add_work(found, _WORK[category])
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
            self.malformed += 1
        return None

    def _add_range(self, event: Object, category: str) -> None:
        kind, label = on_host(event["name"], category)
        get = event.get("args", _NO_ARGUMENTS).get
        number = get("Sequence number", -1)
        if kind is _OPERATOR:
            sizes, types = get("Input Dims", ()), get("Input type")
            if (index := self._indexes.get(key := dumps((label, sizes, types), 2))) is None:
                index = self._indexes[key] = self._index(signature(label, sizes, types))
            self._keep(event, kind, index)
        elif kind is _STEP:
            self._keep(event, kind, self._index(label), self._index(str(event.get("pid"))))
        elif kind:
            self._keep(event, kind, self._index(label), number)
        if kind is not _NODE and ((is_node := get("Fwd thread id")) or number >= 0):
            self._keep(event, Kind.BARE_NODE if is_node else Kind.FORWARD, 0, number)

    def _add_work(self, event: Object, kind: str) -> None:
        arguments = event.get("args", _NO_ARGUMENTS)
        key = dumps((event["name"], *map(arguments.get, OF_A_LAUNCH)), 2)
        if (index := self._indexes.get(key)) is None:
            index = self._indexes[key] = self._index(work_label(kind, event["name"], arguments))
        self._keep(event, Kind.WORK, index, arguments.get("correlation", -2))

    def _index(self, label: Hashable) -> int:
        if (index := self._indexes.get(label)) is None:
            index = self._indexes[label] = len(self.labels)
            self.labels.append(label)
        return index

    def _keep(self, event: Object, kind: Kind, label: int, number: int = 0) -> None:
        start, length, threads = event["ts"], event["dur"], self._threads
        if not (0 <= start < _LATEST and 0 <= length < _LATEST):
            raise ValueError("no real time")
        thread = threads.setdefault(event.get("tid"), len(threads))
        self._rows[kind] += _PACKED(start, length, thread, label, int(number))

    def tables(self) -> tuple[dict[Kind, Rows], float]:
        """Also returns the time of the first event, in the file's microseconds."""
        tables = {kind: np.frombuffer(self._rows.pop(kind, bytearray()), ROW) for kind in Kind}
        # Work that had not finished when the profiler stopped has no times.
        tables[Kind.WORK] = tables[Kind.WORK][tables[Kind.WORK]["start"] > 0]
        first = min((rows["start"].min() for rows in tables.values() if len(rows)), default=0.0)
        for kind, rows in tables.items():
            rows["start"] -= first
            rows["end"] = (rows["start"] + rows["end"]) * 1e-6  # it held the length
            rows["start"] *= 1e-6
            tables[kind] = rows[np.lexsort((-rows["end"], rows["start"]))]
        return tables, float(first)
