"""What the names and arguments of torch.profiler's events mean."""

import re
import sys
from collections.abc import Hashable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from truelap.core.units import Word
from truelap.trace.cells import COMPILING, DATA, OPTIMIZER, is_operators_name
from truelap.trace.exported.stream import Object
from truelap.trace.model import ON_DEVICE, TO_DEVICE, TO_HOST, Activity, Shapes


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


_MOST_NAMES = 1 << 16  # that are remembered with their meaning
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
OF_A_LAUNCH = (
    *("device", "stream", "grid", "block", "registers per thread", "shared memory"),
    *("Process Group Name", "Collective name"),
)
_LARGEST = 1 << 62  # of a launch's sizes


@lru_cache(_MOST_NAMES)
def on_host(name: str, category: str) -> tuple[Kind | None, str]:
    if kind := next((_RANGES[pattern] for pattern in _RANGES if re.match(pattern, name)), None):
        return kind, name
    if part := next((_PARTS[pattern] for pattern in _PARTS if re.match(pattern, name)), None):
        return Kind.PART, part
    if category == "user_annotation":
        return None if _NOT_LAPS.search(name) else Kind.LAP, name
    return Kind.OPERATOR if is_operators_name(name) else None, name


@lru_cache(_MOST_NAMES)
def in_python(name: str) -> tuple[Kind, Hashable] | None:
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


def signature(name: str, sizes: Any, types: Any) -> Signature:
    """It has the shapes of tensors with a dimension, and not of lists of tensors."""
    shapes = tuple(tuple(each) for each in sizes if each and all(type(n) is int for n in each))
    return Signature(name, shapes, _DTYPES.get(str(types[0])) if types else None)


def work_label(kind: str, name: str, arguments: Object) -> WorkLabel:
    device, stream, grid, block, registers, shared, group, collective = map(
        arguments.get, OF_A_LAUNCH
    )
    if kind == "copy":
        way = next((way for word, way in _TRANSFERS.items() if word in name), None)
        kind, name = ("transfer", way) if way else (kind, ON_DEVICE)
    elif kind == "memset":
        name = kind
    launch = [prod(map(int, grid or [0])), prod(map(int, block or [0]))]
    launch += [int(registers or 0), int(shared or 0)]
    if not all(0 <= size < _LARGEST for size in launch) or not all(launch[:2]):
        launch = []
    place = f"cuda:{int(device or 0)}", int(stream or 0) % _LARGEST
    activity = Activity(kind, sys.intern(name), *place, 0, 0, 0, *launch)
    # A send or a receive is between two of the group's ranks only.
    is_of_all = activity.is_collective and collective not in ("send", "recv")
    return WorkLabel(activity, str(group or "") if is_of_all else None)
