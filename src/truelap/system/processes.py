"""Child processes that end when they should, with all that they started."""

import json
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

_MARK = "TRUELAP_CHILD"
_BOOTSTRAP = """\
import time; started = time.monotonic()
import json, sys; arguments, sys.path[:] = json.loads(sys.argv.pop())
from truelap.system.processes import die_with_parent; die_with_parent()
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
    mark, given = uuid.uuid4().hex, json.dumps([arguments, list(map(str, sys.path))])
    child = subprocess.Popen(
        [sys.executable, "-u", "-c", _BOOTSTRAP.format(module=module), given],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env={**os.environ, **(variables or {}), _MARK: mark},
        start_new_session=True,
    )
    try:
        return child.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _end_all(child, mark)


def die_with_parent() -> None:
    """Standard input is a pipe from the parent. If it closes, the kernel ends this whole group."""
    if sys.platform != "win32":
        import fcntl

        lifeline = os.dup(0)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _end_all(child: "subprocess.Popen[bytes]", mark: str) -> None:
    import psutil

    with suppress(OSError, AttributeError):
        os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    # A descendant may have left the group, but it still carries the mark.
    marked = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(_MARK) == mark:
                process.kill()
                marked.append(process)
    with suppress(subprocess.TimeoutExpired):  # it can be stuck in the driver
        child.communicate(timeout=10)
    psutil.wait_procs(marked, timeout=0.5)
