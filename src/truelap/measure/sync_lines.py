"""Finding the source lines at which a call waits for the GPU."""

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from truelap.core.errors import Unavailable
from truelap.core.log import log
from truelap.introspect.source_lines import LIBRARY, PLUMBING, USER, describe, owner_of
from truelap.measure.workload import Workload

_BlamedLines = tuple[tuple[str, int], ...]
"""The user's file and line number, then those of the library code that it calls, if any."""
WaitsByLine = Counter[tuple[str, ...]]
"""The number of waits for the GPU at each such place, with the lines described as text."""


def waiting_lines(workload: Workload) -> WaitsByLine:
    """Trace one more call, noting when each line begins, and count the waits that fall in each."""
    backend = workload.backend
    try:
        with backend.trace("waits") as tracer:
            args = workload.prepare()
            with _lines_noted(backend.now) as (moments, lines):
                tracer.begin_call()
                began = backend.now()
                result = workload.fn(*args)
                tracer.call_returned()
            workload.settle(result)
            backend.wait()
            tracer.end_call()
    except Unavailable as error:
        log("the lines that wait for the GPU cannot be found", error)
        return Counter()
    trace = tracer.calls[0]
    middles = (began + (wait.start + wait.end) / 2 - trace.start for wait in trace.waits)
    found = (lines[bisect_right(moments, middle) - 1] for middle in middles)
    return Counter(tuple(describe(*place) for place in line) for line in found if line)


@contextmanager
def _lines_noted(now: Callable[[], float]) -> Iterator[tuple[list[float], list[_BlamedLines]]]:
    moments, lines = [now()], list[_BlamedLines]([()])
    users: _BlamedLines = ()  # the user's innermost line, which changes only in the user's code

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        return tracers[owner_of(frame.f_code.co_filename)]

    def in_users_code(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal users
        lines.append(_line_to_blame(frame.f_back if event == "return" else frame))
        moments.append(now())
        users = tuple(line for line in lines[-1] if owner_of(line[0]) == USER)
        return in_users_code

    def in_library(frame: FrameType, event: str, argument: Any) -> Any:
        """A model's library runs millions of lines, so this looks no further up than it must."""
        own: FrameType | None = frame.f_back if event == "return" else frame
        while own and (owner := owner_of(own.f_code.co_filename)) == PLUMBING:
            own = None if own.f_code is waiting_lines.__code__ else own.f_back
        is_library = own and owner == LIBRARY
        lines.append(
            (*users, (own.f_code.co_filename, own.f_lineno)) if own and is_library else users
        )
        moments.append(now())
        return in_library

    tracers = {PLUMBING: None, USER: in_users_code, LIBRARY: in_library}
    earlier = sys.gettrace()  # a debugger's, or coverage's
    sys.settrace(on_call)
    try:
        yield moments, lines
    finally:
        sys.settrace(earlier)


def _line_to_blame(frame: FrameType | None) -> _BlamedLines:
    """The user's innermost line in the timed call, and the library line that it is running."""
    in_library: _BlamedLines = ()
    while frame and frame.f_code is not waiting_lines.__code__:
        owner, line = owner_of(frame.f_code.co_filename), (frame.f_code.co_filename, frame.f_lineno)
        if owner == USER:
            return (line, *in_library)
        if owner == LIBRARY:
            in_library = in_library or (line,)
        frame = frame.f_back
    return in_library
