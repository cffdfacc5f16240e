"""Starting a trial's process, waiting for it within a limit, and leaving nothing of it behind."""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from truelap.backends.pytorch import modes
from truelap.core.log import is_logging, log
from truelap.core.units import duration
from truelap.features.optimization.trials import protection, script_prelude
from truelap.features.optimization.trials.orders import (
    CallRaised,
    Measured,
    Order,
    TrialFailed,
    TrialRanOut,
)
from truelap.features.training.script import variables
from truelap.system import foreground, process_tree
from truelap.system.children import ChildError, ChildTimeout, call_in_child
from truelap.watching.startup import boot

RunTrial = Callable[[Order, float], Measured]  # takes the most seconds to wait

_POLL = 0.02  # seconds between looks at a script's trial
_TO_DIE = 2.0  # seconds for a killed process to end
_LAST_BYTES, _LAST_LINES = 20_000, 25  # of a failed program's output that are shown
_LONGEST_REASON = 200  # characters
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception|Failed)\b.*)", re.M)


@contextmanager
def private_folder() -> Iterator[Path]:
    # TemporaryDirectory may follow a link to change the permissions of what it cannot remove.
    folder = os.path.realpath(tempfile.mkdtemp(prefix="truelap-"))
    try:
        yield Path(folder)
    finally:
        with foreground.interrupts_ignored():
            shutil.rmtree(folder, ignore_errors=True)


def run_call(load: Callable[[], Any], forks: bool, order: Order, timeout: float) -> Measured:
    """`load` gives the callable and its arguments, in the child."""
    from truelap.features.optimization.trials import call_trial

    with private_folder() as folder, open(folder / "output", "ab") as output:
        work = partial(call_trial.run, load, order, str(folder), forks)
        fork_within = modes.of_this_thread() if forks else None
        settings = protection.variables(folder)
        try:
            return call_in_child(
                work, timeout, variables=settings, output=output, fork_within=fork_within
            )
        except ChildTimeout:
            raise _ran_out(timeout) from None
        except ChildError as error:
            reason = error.problem.removeprefix("NoGraphWarning: ")
            raise CallRaised(reason[:_LONGEST_REASON], error.evidence) from None
        finally:
            if is_logging():
                log(f"the trial's output ended with:\n{_last_output(folder)}")


def run_script(words: Sequence[str], order: Order, timeout: float) -> Measured:
    """Run Python with the arguments `words`."""
    with private_folder() as folder:
        (folder / script_prelude.ORDER).write_bytes(pickle.dumps(order))
        report = folder / script_prelude.MEASURED
        settings = variables(folder, None) | protection.variables(folder)
        settings |= {boot.PRELUDE: script_prelude.__name__, script_prelude.FOLDER: str(folder)}
        with _running([sys.executable, *words], settings, folder / "output") as program:
            deadline, measured = time.monotonic() + timeout, None
            while (status := program.poll()) is None and time.monotonic() < deadline:
                measured = measured or _read(report)
                if measured and measured.is_complete:  # a launcher may take long to notice
                    break
                time.sleep(_POLL)
        output = _last_output(folder)
        log(f"the trial's output ended with:\n{output}")
        measured = _read(report)
    if measured and (measured.is_complete or status == 0):
        return measured
    if status is None:
        raise _ran_out(timeout)
    if not status:
        return Measured()
    how = f"{'crashed, ended' if status < 0 else 'exited'} {process_tree.describe_exit(status)}"
    errors = _ERROR.findall(output) if status > 0 else []
    raise TrialFailed((errors or [how])[-1][:_LONGEST_REASON], output)


def _read(report: Path) -> Measured | None:
    """Its folder is private, so unpickling is safe."""
    return pickle.loads(report.read_bytes()) if report.exists() else None


@contextmanager
def _running(
    command: list[str], settings: dict[str, str], output: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    mark = os.urandom(16).hex()
    with open(output, "ab") as file:
        program = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env={**os.environ, **settings, process_tree.MARK: mark},
            start_new_session=True,
            preexec_fn=foreground.on_parents_death(signal.SIGKILL),
        )
    try:
        yield program
    finally:
        with foreground.interrupts_ignored():
            process_tree.kill_all(program.pid, mark)
            with suppress(subprocess.TimeoutExpired):  # as when it is stuck in a driver
                program.wait(_TO_DIE)


def _ran_out(timeout: float) -> TrialFailed:
    return TrialRanOut(f"it had not finished after {duration(timeout)}")


def _last_output(folder: Path) -> str:
    with open(folder / "output", "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _LAST_BYTES))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_LAST_LINES:])
