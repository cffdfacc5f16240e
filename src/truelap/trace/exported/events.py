"""The events of a torch.profiler file that matter, in tables that take 32 bytes for each."""

import re
import struct
import sys
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from truelap.core.units import Word
from truelap.trace.cells import DATA, OPTIMIZER, is_operators_name
from truelap.trace.exported import header, stream
from truelap.trace.exported.columns import ROW, Rows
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
    PART = "part"  # DATA or OPTIMIZER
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
_PARTS = {"enumerate(DataLoader)#": DATA, "Optimizer.": OPTIMIZER}
_OPTIMIZERS_FUNCTIONS = re.compile(
    r"torch/(nn/utils/clip_grad|amp/grad_scaler)\.py:(clip_grad_\w+|step|update|unscale_)$"
)
_NOT_LAPS = ("nccl:", "DistributedDataParallel.", "## Call CompiledFxGraph")  # PyTorch's own
_FUNCTION = re.compile(r"(?:.*-packages/|.*/lib/python3[.\d]*/)?([^<].*)\((\d+)\): (.+)", re.S)
_LIBRARIES = sys.stdlib_module_names | {"torch", "triton", "numpy", "truelap"}
_DTYPES = {"float": "float32", "double": "float64", "c10::Half": "float16"}
_DTYPES |= {"c10::BFloat16": "bfloat16"}
_TRANSFERS = {"HtoD": TO_DEVICE, "DtoH": TO_HOST}
_NO_ARGUMENTS: Object = {}


def read(path: Path) -> Events:
    """Raises ValueError, with the cause, if the file holds nothing to profile."""
    collector, facts = _Collector(), header.Collector()
    is_whole = stream.parse(path, collector.add, facts.add)
    tables, first = collector.tables()
    if not any(len(tables[kind]) for kind in (Kind.OPERATOR, Kind.WORK, Kind.MODULE, Kind.STEP)):
        raise NotATrace(facts.why_no_events(is_whole, collector.count))
    described = facts.header()
    began = None if described.epoch is None else described.epoch + first * 1e-6
    malformed = collector.malformed
    return Events(
        tables, collector.labels, described, began, is_whole, collector.has_stacks, malformed
    )


class _Collector:
    """Its methods run for each of millions of events, so they look up what they can."""

    def __init__(self) -> None:
        self.labels: list[Any] = []
        self.count = self.malformed = 0
        self.has_stacks = False
        self._rows = defaultdict[Kind, bytearray](bytearray)
        self._indexes: dict[Hashable, int] = {}  # into `labels`
        self._threads: dict[object, int] = {}

    def add(self, event: Object) -> None:
        self.count += 1
        if event["ph"] != "X":  # only those have a length
            return
        try:
            category, arguments = event.get("cat"), event.get("args") or _NO_ARGUMENTS
            if category == "python_function":
                self.has_stacks = True
                if event["name"][:1] != "<" and (found := _in_python(event["name"])):
                    self._keep(event, found[0], self._index(found[1]))
            elif category in _OPERATORS:
                self._add_range(event, arguments, category == "user_annotation")
            elif category in _CALLS:
                label = self._index(_text(event["name"]))
                self._keep(event, Kind.CALL, label, arguments.get("correlation", -1))
            elif category in _WORK:
                self._add_work(event, arguments, _WORK[category])
        except (LookupError, TypeError, ValueError, AttributeError, struct.error):
            self.malformed += 1

    def _add_range(self, event: Object, arguments: Object, is_annotation: bool) -> None:
        kind, label = _on_host(event["name"], is_annotation)
        number = arguments.get("Sequence number", -1)
        if kind is Kind.OPERATOR:
            sizes, types = arguments.get("Input Dims", ()), arguments.get("Input type")
            key = label, str(sizes), str(types[0]) if types else ""
            if (index := self._indexes.get(key)) is None:
                signature = Signature(label, _shapes(sizes), _DTYPES.get(key[2]))
                index = self._indexes[key] = self._index(signature)
            self._keep(event, kind, index)
        elif kind is Kind.STEP:
            self._keep(event, kind, self._index(label), self._index(str(event.get("pid"))))
        elif kind:
            self._keep(event, kind, self._index(label), number)
        if kind is not Kind.NODE and arguments.get("Fwd thread id"):
            self._keep(event, Kind.BARE_NODE, 0, number)
        elif kind is not Kind.NODE and number >= 0:
            self._keep(event, Kind.FORWARD, 0, number)

    def _add_work(self, event: Object, arguments: Object, kind: str) -> None:
        get = arguments.get
        key = (
            *(kind, _text(event["name"]), get("device", 0), get("stream", 0)),
            *(prod(map(int, get("grid", (0,)))), prod(map(int, get("block", (0,))))),
            *(get("registers per thread", 0), get("shared memory", 0)),
            *(get("Process Group Name", ""), get("Collective name")),
        )
        if (index := self._indexes.get(key)) is None:
            index = self._indexes[key] = self._index(_work_label(*key))
        self._keep(event, Kind.WORK, index, get("correlation", -2))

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


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError
    return name


@lru_cache(_MOST_NAMES)
def _on_host(name: str, is_annotation: bool) -> tuple[Kind | None, str]:
    if kind := next((_RANGES[pattern] for pattern in _RANGES if re.match(pattern, name)), None):
        return kind, name
    if part := next((_PARTS[start] for start in _PARTS if name.startswith(start)), None):
        return Kind.PART, part
    if is_annotation:
        return None if name.startswith(_NOT_LAPS) else Kind.LAP, name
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
    if path.partition("/")[0].removesuffix(".py") in _LIBRARIES:
        return None
    return Kind.FUNCTION, (f"{path.rpartition('/')[2]}:{line}", function)


def _shapes(sizes: Any) -> Shapes:
    """Those of tensors with a dimension, and not of lists of tensors."""
    return tuple(tuple(each) for each in sizes if each and all(type(n) is int for n in each))


def _work_label(
    kind: str, name: str, device: int, stream: int, *launch_and_collective: Any
) -> WorkLabel:
    *launch, group, collective = launch_and_collective
    if kind == "copy":
        way = next((way for word, way in _TRANSFERS.items() if word in name), None)
        kind, name = ("transfer", way) if way else (kind, "copy on device")
    elif kind == "memset":
        name = kind
    activity = Activity(kind, name, f"cuda:{int(device)}", int(stream), 0, 0, 0, *map(int, launch))
    # A send or a receive is between two of the group's ranks only.
    is_of_all = activity.is_collective and collective not in ("send", "recv")
    return WorkLabel(activity, str(group) if is_of_all else None)
