"""Starting the new process, and making sure that nothing of it is left."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from truelap.measure.cold.record import Record, Request
from truelap.results.codec import decode
from truelap.results.units import duration

_MARK = "TRUELAP_COLD_START"
_GRACE = 0.5  # for the child to say where it hangs
_LAST_OUTPUT = 2000
_BOOTSTRAP = """\
import time; started = time.monotonic()
import sys; _, folder, *sys.path[:] = sys.argv; del sys.argv[1:]
from truelap.measure.cold.child import main; main(folder, started)"""


def run_child(request: Request, folder: Path, variables: dict[str, str]) -> tuple[Record, float]:
    """The child's record, and when it was started. `folder` must be new."""
    folder.mkdir()
    (folder / "request.json").write_text(json.dumps(asdict(request)))
    with open(folder / "output.txt", "wb") as output:
        spawned = time.monotonic()
        child = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOTSTRAP, str(folder), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **variables, _MARK: str(folder)},
            start_new_session=True,
        )
        try:
            status = child.wait(request.timeout + _GRACE)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end_all(child, str(folder))
    if status is None:
        problem = f"the code had not finished after {duration(request.timeout)}"
        raise TimeoutError(_with_evidence(problem, folder))
    if status == 0 and (folder / "record.json").exists():
        return decode(Record, json.loads((folder / "record.json").read_bytes()), "record"), spawned
    if status < 0:
        problem = f"the code crashed ({signal.strsignal(-status)})"
    elif _text(folder / "error.txt"):
        problem = "the code failed"
    else:
        problem = f"the code ended its process with exit code {status}"
    raise RuntimeError(_with_evidence(problem, folder))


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


def _with_evidence(problem: str, folder: Path) -> str:
    ours = str(Path(__file__).parents[2])
    # The fault handler's stacks have truelap's frames in them.
    lines = [line for line in _text(folder / "error.txt").splitlines() if ours not in line]
    output = _text(folder / "output.txt")[-_LAST_OUTPUT:]
    problem += "".join(f", in {stage}" for stage in _text(folder / "stage.txt").splitlines()[-1:])
    parts = [problem, f"Its last output:\n{output}" if output else "", "\n".join(lines)]
    return "\n".join(filter(None, parts))


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace").strip() if path.exists() else ""
