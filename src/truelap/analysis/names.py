"""Kernel names that people can read."""

import ctypes
import re
from collections.abc import Callable
from functools import cache, lru_cache

# Frameworks launch a few generic kernels; the operation is named among the template arguments.
_OPERATION = re.compile(r"\w*(?:Functor|_functor|_kernel|Ops?\b|gemm|fprop|grad)\w*")
_PLUMBING = re.compile(
    r"gpu_kernel|(?:A|B)?(?:Unary|Binary)Functor$|ReduceOp$|.*elementwise_kernel$|OpaqueType"
)


@lru_cache(maxsize=4096)
def demangle(symbol: str) -> str:
    """The C++ name behind a symbol; any other name as it is."""
    demangler = _demangler()
    return demangler(symbol) if demangler and symbol.startswith("_Z") else symbol


@lru_cache(maxsize=4096)
def shorten(name: str) -> str:
    """`void ns::loop<4, ns::AddFunctor<float>>(int)` becomes `loop<AddFunctor>`."""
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
    base = outside.split()[-1].rpartition("::")[2] or name
    candidates = _OPERATION.findall(plain.partition(base + "<")[2].partition(">(")[0])
    operation = next((word for word in candidates if not _PLUMBING.match(word)), None)
    return f"{base}<{operation}>" if operation else base


@cache
def _demangler() -> Callable[[str], str] | None:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    function = library["__cxa_demangle"]
    function.restype = ctypes.c_void_p

    def demangler(symbol: str) -> str:
        address = function(symbol.encode(errors="replace"), None, None, None)
        if not address:
            return symbol
        name = ctypes.string_at(address).decode(errors="replace")
        ctypes.CDLL(None).free(ctypes.c_void_p(address))
        return name

    return demangler
