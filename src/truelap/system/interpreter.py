"""Whether another thread keeps the interpreter busy.

A call that lets go of the GIL, as those of NumPy and PyTorch do, then waits 5 ms to get it back.
"""

import threading
import time
from contextlib import closing

from truelap.system.scheduler import ThreadTimes

_NAP, _HELD_UP = 3e-4, 2e-3
_MAJORITY = 3


def wait_for_gil() -> float | None:
    """Seconds that most naps have to wait for it, or None if they need not."""
    if threading.active_count() == 1:
        return None
    slow, quick = list[float](), list[float]()
    with closing(ThreadTimes()) as times:
        while max(len(slow), len(quick)) < _MAJORITY:
            late = _oversleep(times)
            (slow if late > _HELD_UP else quick).append(late)
    return min(slow) if len(slow) == _MAJORITY else None


def _oversleep(times: ThreadTimes) -> float:
    """Less any wait for a core, which is another process's doing."""
    before, began = times.read(), time.perf_counter()
    time.sleep(_NAP)
    late, after = time.perf_counter() - began - _NAP, times.read()
    return late - (after[1] - before[1] if before and after else 0.0)
