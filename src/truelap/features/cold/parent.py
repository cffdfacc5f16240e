"""Starting the new process, and reading what it leaves."""

import json
import signal
import time
from dataclasses import asdict
from pathlib import Path

from truelap.core.units import duration
from truelap.features.cold.messages import Record, Request
from truelap.results.codec import decode
from truelap.system.process_tree import run_main

_GRACE = 0.5  # for the child to say where it hangs
_LAST_OUTPUT = 2000


def run_child(request: Request, folder: Path, variables: dict[str, str]) -> tuple[Record, float]:
    """The child's record, and when it was started. `folder` must be new."""
    folder.mkdir()
    (folder / "request.json").write_text(json.dumps(asdict(request)))
    with open(folder / "output.txt", "wb") as output:
        spawned = time.monotonic()
        limit = request.timeout + _GRACE
        status = run_main("truelap.features.cold.child", [str(folder)], limit, variables, output)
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
