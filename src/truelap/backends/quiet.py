"""quiet.c, which makes a native call while the program's other threads stand still."""

import ctypes
import threading
from ctypes import c_double, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from truelap.backends import native

_PATIENCE = 0.2


@cache
def helper() -> Any:
    library = native.load(Path(__file__).with_suffix(".c"))
    keeping_the_gil = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int, c_double)
    return keeping_the_gil(("truelap_call_when_quiet", library))


def call(function: Any, argument: int = 0, patience: float = _PATIENCE) -> int:
    """`function` is a C function that returns an int, and takes one or nothing."""
    if threading.active_count() == 1:
        return int(function(argument))
    return int(helper()(ctypes.cast(function, c_void_p), argument, patience))
