"""Native calls that are made while the program's other threads stand still, through quiet.c."""

import threading
from ctypes import PYFUNCTYPE, c_double, c_int, cast
from functools import cache, partial
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

from truelap.backends import native

_PATIENCE = 0.2


class NativeCall(NamedTuple):
    function: Any
    arguments: tuple[Any, ...] = ()
    checked: bool = False
    """Whether a status other than 0 ends the run."""


@cache
def library() -> Any:
    return native.load(Path(__file__).with_suffix(".c"))


def run(*calls: NativeCall, wait: bool = True, patience: float = _PATIENCE) -> int:
    """Make the calls in order. Returns the status of a checked one that fails, or else 0.

    Without `wait`, they do not wait for the other threads' native calls to end.
    """
    if wait and threading.active_count() > 1:
        calls = (NativeCall(library().truelap_wait_until_quiet, (c_double(patience),)), *calls)
    keeping_the_gil = [
        partial(cast(call.function, PYFUNCTYPE(c_int if call.checked else None)), *call.arguments)
        for call in calls
    ]
    # No bytecode runs between the calls, so Python has no chance to hand the GIL over.
    return next(filter(None, map(methodcaller("__call__"), keeping_the_gil)), 0)
