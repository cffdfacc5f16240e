"""A call's GPU work summed by kernel, under names that people can read."""

import ctypes
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

from truelap.trace.model import Trace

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
