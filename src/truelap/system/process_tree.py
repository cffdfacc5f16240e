"""Child processes that end when they should, with all that they started."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

MARK = "TRUELAP_CHILD"
_BOOTSTRAP = """\
import time; started = time.monotonic()
import json, sys; arguments, sys.path[:] = json.loads(sys.argv.pop())
from truelap.system.process_tree import die_with_parent; die_with_parent()
from {module} import main; main(started, *arguments)"""


def run_main(
    module: str,
    arguments: Sequence[str],
    timeout: float,
    variables: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
) -> int | None:
    """Call a module's `main(started, *arguments)` in a new Python, with this one's `sys.path`.

    Returns the exit status, or None if time ran out.
    """
    with started(module, arguments, variables, output) as child:
        try:
            return child.wait(timeout)
        except subprocess.TimeoutExpired:
            return None


@contextmanager
def started(
    module: str,
    arguments: Sequence[str],
    variables: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
    keep: Sequence[int] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """As `run_main`, but the child runs beside the block. It inherits the descriptors in `keep`."""
    mark, given = uuid.uuid4().hex, json.dumps([arguments, list(map(str, sys.path))])
    child = subprocess.Popen(
        [sys.executable, "-u", "-c", _BOOTSTRAP.format(module=module), given],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env={**os.environ, **(variables or {}), MARK: mark},
        start_new_session=True,
        pass_fds=keep,
    )
    try:
        yield child
    finally:
        end_all(child, mark)


def die_with_parent(pipe: int = 0) -> None:
    """`pipe` comes from the parent. If it closes, the kernel ends this whole group."""
    if sys.platform != "win32":
        import fcntl

        lifeline = os.dup(pipe)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def is_running(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def has_dead_child(pid: int) -> bool:
    return not all(is_running(process.pid) for process in _tree(pid)[1:])


def cpu_time(pid: int) -> float:
    """Of a process and all beneath it."""
    import psutil

    total = 0.0
    for process in _tree(pid):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def end_tree(pid: int, grace: float = 5.0, kill_first: bool = False) -> None:
    """Ask a process and all beneath it to end, and then kill those that have not."""
    tree = _tree(pid)
    kill = getattr(signal, "SIGKILL", signal.SIGTERM)
    _signal_all(tree[:kill_first], kill, grace)
    for number in (signal.SIGTERM, kill):
        _signal_all(tree, number, grace)


def kill_group(leader: int) -> None:
    tree = _tree(leader)
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    _signal_all(tree, signal.SIGKILL, 5.0)


def _tree(pid: int) -> list[Any]:
    import psutil

    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def _signal_all(targets: Sequence[Any], number: int, patience: float) -> None:
    """Waits without reaping, which is for each one's own parent to do."""
    import psutil

    for process in targets:
        with suppress(psutil.Error):
            process.send_signal(number)
    deadline = time.monotonic() + patience
    while any(is_running(process.pid) for process in targets) and time.monotonic() < deadline:
        time.sleep(0.01)


def end_all(child: "subprocess.Popen[bytes]", mark: str) -> None:
    import psutil

    with suppress(OSError, AttributeError):
        os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    # A descendant may have left the group, but it still carries the mark.
    marked = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK) == mark:
                process.kill()
                marked.append(process)
    with suppress(subprocess.TimeoutExpired):  # it can be stuck in the driver
        child.communicate(timeout=10)
    psutil.wait_procs(marked, timeout=0.5)
