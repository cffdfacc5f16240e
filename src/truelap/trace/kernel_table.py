"""A call's GPU work summed by kernel, under names that people can read."""

import ctypes
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

from truelap.trace.library_kernels import describe
from truelap.trace.limits import Limit
from truelap.trace.model import Activity, Trace
from truelap.trace.occupancy import OccupancyCap, local_bytes, multiprocessors_of, residency

# Libraries launch a few generic kernels; the operation is named among the template arguments.
_GENERIC = re.compile(r"(\w+_)?(elementwise|reduce|multi_tensor_apply|device)_kernel\w*|Kernel2?")
_OPERATION = re.compile(
    r"\w*(?:Functor|[Kk]ernel|functor|Ops?\b|gemm|fprop|grad|_cuda|_impl|launch_)\w*"
)
# These match `_OPERATION`, but only wrap the real one.
_WRAPPER = re.compile(r"gpu_\w*kernel|[AB]?(Unary|Binary)Functor$|ReduceOp$|kernel$")


@dataclass(frozen=True)
class Kernel:
    """A kernel, copy or memset on one stream. `count` and `time` are means for one call."""

    name: str
    count: float
    time: float
    stream: int
    device: str
    kind: str
    full_name: str = field(repr=False)
    # Of a kernel's longest launch in a typical call, as it was traced.
    blocks: int | None = field(default=None, repr=False)
    threads: int | None = field(default=None, repr=False)
    """In a block."""
    registers: int | None = field(default=None, repr=False)
    """For a thread."""
    shared_bytes: int | None = field(default=None, repr=False)
    """For a block."""
    local_bytes: int | None = field(default=None, repr=False)
    """For a thread."""
    occupancy: float | None = field(default=None, repr=False)
    """The most of its warps that a multiprocessor holds, as a share of the most for any kernel."""
    occupancy_cap: OccupancyCap | None = field(default=None, repr=False)
    waves: float | None = field(default=None, repr=False)
    """Its blocks, over the blocks that the GPU can hold at a time."""
    # With `explain`, `flops` or `nbytes`.
    limit: Limit | None = field(default=None, repr=False)
    evidence: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)
    utilization: dict[str, float] = field(default_factory=dict, repr=False, hash=False)
    """With hardware counters: each unit's share of its peak, under its word for `limit`."""
    remedy: str | None = field(default=None, repr=False)
    is_done: bool = field(default=False, repr=False)
    """Whether it is at a ceiling with useful work, so that tuning it gains little."""
    gain: float | None = field(default=None, repr=False)
    """The most times as fast that mending it can make the call's GPU work, if that is known."""
    operator: str | None = field(default=None, repr=False)
    """The PyTorch operator whose roofline it was judged by."""

    @property
    def description(self) -> str | None:
        """What a library's cryptic name says, such as "float32 matmul, no tensor cores"."""
        return describe(self.full_name)


def launches_in(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.count for kernel in kernels)


def are_uneven(kernels: Iterable[Kernel]) -> bool:
    """Whether the traced calls differ in what they launch, as a fractional mean count shows."""
    return any(kernel.count % 1 for kernel in kernels)


def kernel_table(calls: Sequence[Trace]) -> tuple[Kernel, ...]:
    counts: Counter[tuple[str, str, str, int]] = Counter()
    seconds: defaultdict[tuple[str, str, str, int], float] = defaultdict(float)
    for call in calls:
        for kind, name, device, stream, start, end, *_ in call.activities:
            key = kind, name, device, stream
            counts[key] += 1
            seconds[key] += end - start
    rows = []
    for key in sorted(seconds, key=seconds.__getitem__, reverse=True):
        kind, symbol, device, stream = key
        whole, rest = divmod(counts[key], len(calls))
        count, time = counts[key] / len(calls) if rest else whole, seconds[key] / len(calls)
        name = demangle(symbol)
        rows.append(Kernel(shorten(name), count, time, stream, device, kind, full_name=name))
    return tuple(rows)


def typical_call(calls: Sequence[Trace]) -> Trace:
    ordered = sorted(calls, key=lambda call: sum(a.seconds for a in call.activities))
    return ordered[len(calls) // 2]


def with_launches(
    kernels: Iterable[Kernel], call: Trace, gpus: Mapping[str, Mapping[str, Any]]
) -> tuple[Kernel, ...]:
    """Add each kernel's longest launch in `call`. `gpus` is as in a result's environment."""
    launches = sorted((a for a in call.activities if a.blocks), key=lambda a: a.seconds)
    longest = {(demangle(a.name), a.device, a.stream): a for a in launches}
    return tuple(
        _with_launch(kernel, launch, call, gpus.get(kernel.device, {}))
        if (launch := longest.get((kernel.full_name, kernel.device, kernel.stream)))
        else kernel
        for kernel in kernels
    )


def _with_launch(kernel: Kernel, launch: Activity, call: Trace, card: Mapping[str, Any]) -> Kernel:
    kernel = replace(kernel, blocks=launch.blocks, threads=launch.threads)
    kernel = replace(kernel, registers=launch.registers, shared_bytes=launch.shared_bytes)
    if not (gpu := multiprocessors_of(card)):
        return kernel
    resident = residency(launch, gpu)
    return replace(
        kernel,
        local_bytes=local_bytes(launch, call.local_for_any_kernel, gpu),
        occupancy=resident.occupancy,
        occupancy_cap=resident.cap,
        waves=launch.blocks / (resident.blocks * gpu.count),
    )


@lru_cache(maxsize=4096)
def demangle(symbol: str) -> str:
    """The C++ name behind a symbol; any other name as it is."""
    demangler = _demangler()
    if not (demangler and symbol.startswith("_Z")):
        return symbol
    address = demangler(symbol.encode(errors="replace"), None, None, None)
    if not address:
        return symbol
    name = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name


@lru_cache(maxsize=4096)
def shorten(name: str) -> str:
    """`void at::reduce_kernel<4, at::MaxOps<float>>(int)` becomes `reduce_kernel<MaxOps>`."""
    plain = name.replace("(anonymous namespace)::", "")
    outside, depth = "", 0
    for character in plain:
        if character == "(" and depth == 0:
            break
        depth += character == "<"
        outside += character if depth == 0 else ""
        depth -= character == ">" and depth > 0
    if outside == name or not outside.strip():
        return name
    *scopes, base = outside.split()[-1].split("::")
    if base == "kernel" and scopes:
        return f"{scopes[-1]}::kernel"
    arguments = plain.partition(base + "<")[2] if _GENERIC.fullmatch(base) else ""
    operation = next((w for w in _OPERATION.findall(arguments) if not _WRAPPER.match(w)), None)
    return f"{base}<{operation}>" if operation else base or name


@cache
def _demangler() -> Callable[..., int | None] | None:
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    function.restype = ctypes.c_void_p
    return function
