"""The events of a torch.profiler file that matter, in tables that take 32 bytes for each."""

import re
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from marshal import dumps  # the quickest way to make a key of nested lists
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from truelap.core.units import Word
from truelap.trace.cells import COMPILING, DATA, OPTIMIZER, is_operators_name
from truelap.trace.exported import header, stream
from truelap.trace.exported.columns import ROW, Column, Rows
from truelap.trace.exported.stream import NotATrace, Object
from truelap.trace.model import TO_DEVICE, TO_HOST, Activity, Shapes


class Kind(Word):
    """What the events of a table are. The comments say what their `label` and `number` are."""

    STEP = "step"  # its name; its process
    OPERATOR = "operator"  # a `Signature`
    FORWARD = "forward"  # what may have made a node of autograd's graph: its sequence number
    NODE = "node"  # a node's backward work: likewise, or -1
    BARE_NODE = "bare node"  # the same without the engine's own work, which old files lack
    MODULE = "module"  # such as "Linear_3"
    FUNCTION = "function"  # of Python, and not of PyTorch: its line and its name
    LAP = "lap"  # a `record_function`: its name
    PART = "part"  # DATA, OPTIMIZER or COMPILING
    COMPILED = "compiled"
    COLLECTIVE = "collective"  # on the host: its name
    CALL = "call"  # of the GPU's driver or runtime: its name; the id of its launch
    WORK = "work"  # on a GPU: a `WorkLabel`; the id of its launch


class Signature(NamedTuple):
    name: str
    shapes: Shapes
    dtype: str | None  # of its first argument


class WorkLabel(NamedTuple):
    activity: Activity  # without its times and its launch
    group: str | None  # of a collective; "" if the file does not say, and None for other work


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
_LATEST = 1e17  # microseconds; a later time or a longer event is no real one
_MOST_NAMES = 1 << 16  # that are remembered with their meaning
# The second name of each pair is that of files from before 2023.
_OPERATORS = {"cpu_op", "Operator", "user_annotation"}
_CALLS = {"cuda_runtime", "Runtime", "cuda_driver"}
_WORK = {"kernel": "kernel", "Kernel": "kernel", "gpu_memcpy": "copy", "Memcpy": "copy"}
_WORK |= {"gpu_memset": "memset", "Memset": "memset"}
_RANGES = {
    r"ProfilerStep#\d+$": Kind.STEP,
    r"autograd::engine::evaluate_function": Kind.NODE,
    r"Torch-Compiled Region|CompiledFunction$": Kind.COMPILED,
    r"gloo:": Kind.COLLECTIVE,
}
_PARTS = {r"enumerate\(DataLoader\)#": DATA, r"Optimizer\.": OPTIMIZER}
_PARTS |= {r"(_compile\.compile_inner|compile_fx\S*) \(dynamo_timed\)": COMPILING}
_OPTIMIZERS_FUNCTIONS = re.compile(
    r"torch/(nn/utils/clip_grad|amp/grad_scaler)\.py:(clip_grad_\w+|step|update|unscale_)$"
)
# PyTorch's own annotations, and the files that its compiler writes.
_NOT_LAPS = re.compile(
    r"^nccl:|^DistributedDataParallel\.|^## Call Compiled|dynamo_timed|compile_id="
)
_GENERATED = re.compile(r"\bc[a-z\d]{51}\.py$")
_FUNCTION = re.compile(r"(?:.*-packages/|.*/lib/python3[.\d]*/)?([^<].*)\((\d+)\): (.+)", re.S)
_LIBRARIES = sys.stdlib_module_names | {"torch", "triton", "numpy", "truelap"}
_DTYPES = {"float": "float32", "double": "float64", "c10::Half": "float16"}
_DTYPES |= {"c10::BFloat16": "bfloat16"}
_TRANSFERS = {"HtoD": TO_DEVICE, "DtoH": TO_HOST}
_NO_ARGUMENTS: Object = {}
_OF_A_LAUNCH = (
    *("device", "stream", "grid", "block", "registers per thread", "shared memory"),
    *("Process Group Name", "Collective name"),
)
_LARGEST = 1 << 62  # of a launch's sizes
# An enumeration's members are slow to look up.
_OPERATOR, _STEP, _NODE, _CALL = Kind.OPERATOR, Kind.STEP, Kind.NODE, Kind.CALL


def read(path: Path) -> Events:
    """Raises ValueError, with the cause, if the file holds nothing to profile."""
    collector = _EventCollector(facts := header.HeaderCollector())
    is_whole = stream.parse(path, collector.take, lambda: collector.count)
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
                if found["name"][:1] != "<" and (meaning := _in_python(found["name"])):
                    self._keep(found, meaning[0], self._index(meaning[1]))
            elif category in _CALLS:
                number = found.get("args", _NO_ARGUMENTS).get("correlation", -1)
                self._keep(found, _CALL, self._index("" + found["name"]), number)
            elif category in _WORK:
                self._add_work(found, _WORK[category])
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
            self.malformed += 1
        return None

    def _add_range(self, event: Object, category: str) -> None:
        kind, label = _on_host(event["name"], category)
        get = event.get("args", _NO_ARGUMENTS).get
        number = get("Sequence number", -1)
        if kind is _OPERATOR:
            sizes, types = get("Input Dims", ()), get("Input type")
            if (index := self._indexes.get(key := dumps((label, sizes, types), 2))) is None:
                dtype = _DTYPES.get(str(types[0])) if types else None
                index = self._indexes[key] = self._index(Signature(label, _shapes(sizes), dtype))
            self._keep(event, kind, index)
        elif kind is _STEP:
            self._keep(event, kind, self._index(label), self._index(str(event.get("pid"))))
        elif kind:
            self._keep(event, kind, self._index(label), number)
        if kind is not _NODE and ((is_node := get("Fwd thread id")) or number >= 0):
            self._keep(event, Kind.BARE_NODE if is_node else Kind.FORWARD, 0, number)

    def _add_work(self, event: Object, kind: str) -> None:
        arguments = event.get("args", _NO_ARGUMENTS)
        key = dumps((event["name"], *map(arguments.get, _OF_A_LAUNCH)), 2)
        if (index := self._indexes.get(key)) is None:
            index = self._indexes[key] = self._index(_work_label(kind, event["name"], arguments))
        self._keep(event, Kind.WORK, index, arguments.get("correlation", -2))

    def _index(self, label: Hashable) -> int:
        if (index := self._indexes.get(label)) is None:
            index = self._indexes[label] = len(self.labels)
            self.labels.append(label)
        return index

    def _keep(self, event: Object, kind: Kind, label: int, number: int = 0) -> None:
        start, length, threads = event["ts"], event["dur"], self._threads
        if not (0 <= start < _LATEST and 0 <= length < _LATEST):
            raise ValueError
        thread = threads.setdefault(event.get("tid"), len(threads))
        self._rows[kind] += _PACKED(start, length, thread, label, number)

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


@lru_cache(_MOST_NAMES)
def _on_host(name: str, category: str) -> tuple[Kind | None, str]:
    if kind := next((_RANGES[pattern] for pattern in _RANGES if re.match(pattern, name)), None):
        return kind, name
    if part := next((_PARTS[pattern] for pattern in _PARTS if re.match(pattern, name)), None):
        return Kind.PART, part
    if category == "user_annotation":
        return None if _NOT_LAPS.search(name) else Kind.LAP, name
    return Kind.OPERATOR if is_operators_name(name) else None, name


@lru_cache(_MOST_NAMES)
def _in_python(name: str) -> tuple[Kind, Hashable] | None:
    if name.startswith("nn.Module: "):
        return Kind.MODULE, name.removeprefix("nn.Module: ")
    if not (found := _FUNCTION.fullmatch(name)):
        return None
    path, line, function = found.groups()
    if _OPTIMIZERS_FUNCTIONS.match(f"{path}:{function}"):
        return Kind.PART, OPTIMIZER
    if path.partition("/")[0].removesuffix(".py") in _LIBRARIES or _GENERATED.search(path):
        return None
    return Kind.FUNCTION, (f"{path.rpartition('/')[2]}:{line}", function)


def _shapes(sizes: Any) -> Shapes:
    """Those of tensors with a dimension, and not of lists of tensors."""
    return tuple(tuple(each) for each in sizes if each and all(type(n) is int for n in each))


def _work_label(kind: str, name: str, arguments: Object) -> WorkLabel:
    device, stream, grid, block, registers, shared, group, collective = map(
        arguments.get, _OF_A_LAUNCH
    )
    if kind == "copy":
        way = next((way for word, way in _TRANSFERS.items() if word in name), None)
        kind, name = ("transfer", way) if way else (kind, "copy on device")
    elif kind == "memset":
        name = kind
    launch = [prod(map(int, grid or [0])), prod(map(int, block or [0]))]
    launch += [int(registers or 0), int(shared or 0)]
    if not all(0 <= size < _LARGEST for size in launch) or not all(launch[:2]):
        launch = []
    place = f"cuda:{int(device or 0)}", int(stream or 0) % _LARGEST
    activity = Activity(kind, "" + name, *place, 0, 0, 0, *launch)
    # A send or a receive is between two of the group's ranks only.
    is_of_all = activity.is_collective and collective not in ("send", "recv")
    return WorkLabel(activity, str(group or "") if is_of_all else None)
