"""Whether another thread keeps the interpreter busy.

A call that lets go of the GIL, as those of NumPy and PyTorch do, then waits 5 ms to get it back.
"""

import threading
import time
from contextlib import closing

from truelap.system.cpu import ThreadTimes, wants_a_core

_NAP, _LONG_NAP = 3e-4, 0.02
_HELD_UP, _AT_WORK = 2e-3, 5e-4
_MAJORITY = 3


def wait_for_gil() -> float | None:
    """Seconds that most naps have to wait for it, or None if they need not."""
    others = [t.native_id for t in threading.enumerate() if t is not threading.current_thread()]
    if not others:
        return None
    wait = _wait_after(_NAP)
    # On a crowded machine a short nap is over before a busy thread gets a core.
    if wait is None and any(wants_a_core(thread) for thread in others if thread):
        return _wait_after(_LONG_NAP)
    return wait


def _wait_after(nap: float) -> float | None:
    slow, quick = list[float](), list[float]()
    cpu_before = _cpu_of_other_threads()
    with closing(ThreadTimes()) as times:
        while max(len(slow), len(quick)) < _MAJORITY:
            late = _oversleep(nap, times)
            (slow if late > _HELD_UP else quick).append(late)
    # A coarse timer or a stalled virtual machine makes naps late too, while the threads are idle.
    at_work = _cpu_of_other_threads() - cpu_before > _AT_WORK
    return min(slow) if at_work and len(slow) == _MAJORITY else None


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


def _oversleep(nap: float, times: ThreadTimes) -> float:
    """Less any wait for a core, which is another process's doing."""
    before, began = times.read(), time.perf_counter()
    time.sleep(nap)
    late, after = time.perf_counter() - began - nap, times.read()
    return late - (after[1] - before[1] if before and after else 0.0)
