"""Looking at a process and its descendants, and ending them all."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

MARK = "TRUELAP_CHILD"  # the environment variable by which a child's descendants are found
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_GRACE = 5.0  # seconds for a process to end after a signal; it can be stuck in the GPU's driver


def is_running(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def has_dead_child(pid: int) -> bool:
    return not all(is_running(process.pid) for process in _tree(pid)[1:])


def cpu_time(pid: int) -> float:
    """The CPU seconds that a process and all its descendants have used."""
    import psutil

    total = 0.0
    for process in _tree(pid):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def end_tree(pid: int, grace: float = _GRACE, kill_first: bool = False) -> None:
    """Send SIGTERM to a process and its descendants, and kill those left after `grace` seconds.

    With `kill_first`, the process itself is killed before the others are asked to end.
    """
    tree = _tree(pid)
    _signal_all(tree[:kill_first], _KILL, grace)
    for number in (signal.SIGTERM, _KILL):
        _signal_all(tree, number, grace)


def _tree(pid: int) -> list[Any]:
    import psutil

    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def _signal_all(targets: Sequence[Any], number: int, timeout: float) -> None:
    """Signal processes and wait for them to end. Reaping each is left to its own parent."""
    import psutil

    for process in targets:
        with suppress(psutil.Error):
            process.send_signal(number)
    deadline = time.monotonic() + timeout
    while any(is_running(process.pid) for process in targets) and time.monotonic() < deadline:
        time.sleep(0.01)


def kill_all(leader: int, mark: str) -> None:
    """Kill a process, its group, its descendants, and all that have `mark` in their environment."""
    import psutil

    targets = _tree(leader)
    with suppress(OSError, AttributeError):
        os.killpg(leader, signal.SIGKILL)
    # A descendant may have left the group and lost its parent, but it still carries the mark.
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK) == mark:
                targets.append(process)
    _signal_all(targets, _KILL, _GRACE)


def describe_exit(status: int) -> str | None:
    """How a process ended, as in "by SIGKILL"; None if it succeeded."""
    if status >= 0:
        return f"with exit code {status}" if status else None
    with suppress(ValueError):
        return f"by {signal.Signals(-status).name}"
    return f"by signal {-status}"
