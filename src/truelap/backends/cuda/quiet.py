"""Making native calls while the program's other threads are held still, through quiet.c."""

import threading
from ctypes import PYFUNCTYPE, c_double, c_int, cast
from functools import cache, partial
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

from truelap.backends import native

_TIMEOUT = 0.2  # seconds to wait for other threads at most, since some never sleep


class NativeCall(NamedTuple):
    function: Any
    arguments: tuple[Any, ...] = ()
    checked: bool = False  # whether a status other than 0 cancels the calls after this one


@cache
def library() -> Any:
    return native.load(Path(__file__).with_suffix(".c"))


def run(*calls: NativeCall, wait: bool = True, timeout: float = _TIMEOUT) -> int:
    """Make the calls in order, holding the GIL. Returns a failed checked call's status, or else 0.

    With `wait`, first wait for the native calls that other threads are in to end.
    """
    if wait and threading.active_count() > 1:
        calls = (NativeCall(library().truelap_wait_until_quiet, (c_double(timeout),)), *calls)
    keeping_the_gil = [
        partial(cast(call.function, PYFUNCTYPE(c_int if call.checked else None)), *call.arguments)
        for call in calls
    ]
    # No bytecode runs between the calls, so Python has no chance to hand the GIL over.
    return next(filter(None, map(methodcaller("__call__"), keeping_the_gil)), 0)
