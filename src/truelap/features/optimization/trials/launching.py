"""Starting a trial's process, waiting for it within a limit, and leaving nothing of it behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from truelap.backends.pytorch import modes
from truelap.core.log import is_logging, log
from truelap.core.units import duration
from truelap.features.optimization.trials import protection, script_prelude
from truelap.features.optimization.trials.libraries import Libraries
from truelap.features.optimization.trials.orders import (
    CallRaised,
    Measured,
    Order,
    TrialFailed,
    TrialRanOut,
)
from truelap.features.optimization.trials.script_prelude import put, take
from truelap.features.training.script import variables
from truelap.system import foreground, process_tree
from truelap.system.children import Child, ChildError, ChildTimeout
from truelap.watching.startup import boot

_TO_DIE = 2.0  # seconds for a killed process to end
_LAST_BYTES, _LAST_LINES = 20_000, 25  # of a failed program's output that are shown
_LONGEST_REASON = 200  # characters
_ERROR = re.compile(
    r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception|Failed|NoGraphWarning)\b.*)", re.M
)


@contextmanager
def private_folder() -> Iterator[Path]:
    # TemporaryDirectory may follow a link to change the permissions of what it cannot remove.
    folder = os.path.realpath(tempfile.mkdtemp(prefix="truelap-"))
    try:
        yield Path(folder)
    finally:
        with foreground.interrupts_ignored():
            shutil.rmtree(folder, ignore_errors=True)


class CallProcess(ExitStack):
    """`load` gives the callable and its arguments, in the child."""

    def __init__(self, load: Callable[[], Any], forks: bool, known: Libraries | None) -> None:
        from truelap.features.optimization.trials import call_trial

        super().__init__()
        with ExitStack() as undo:
            self._folder = folder = undo.enter_context(private_folder())
            output = undo.enter_context(open(folder / "output", "ab"))
            prepare = partial(call_trial.prepare, load, str(folder), forks, known)
            fork_within = modes.of_this_thread() if forks else None
            child = Child(prepare, protection.variables(folder), output, fork_within)
            self._child, self._work = undo.enter_context(child), call_trial.run
            self.push(undo.pop_all())

    def is_ready(self, timeout: float) -> bool:
        self._child.send(bool)
        with suppress(ChildError):
            return bool(self._child.answer(timeout))
        return False

    def run(self, order: Order, timeout: float) -> Measured:
        self._child.send(self._work, order)
        try:
            measured: Measured = self._child.answer(timeout)
        except ChildTimeout:
            raise _ran_out(timeout) from None
        except ChildError as error:
            raise CallRaised(_reason(error.problem), error.evidence) from None
        finally:
            if is_logging():
                log(f"the trial's output ended with:\n{_last_output(self._folder)}")
        return measured


class ScriptProcess(ExitStack):
    """Python, with the arguments `words`. Without libraries to import it starts with its order."""

    def __init__(self, words: Sequence[str], known: Libraries | None) -> None:
        super().__init__()
        self._words, self._folder = words, self.enter_context(private_folder())
        self._program: subprocess.Popen[bytes] | None = None
        if known:
            put(self._folder, script_prelude.LIBRARIES, known)
            self._program = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        folder = self._folder
        settings = variables(folder, None) | protection.variables(folder)
        settings |= {boot.PRELUDE: script_prelude.__name__, script_prelude.FOLDER: str(folder)}
        command = [sys.executable, *self._words]
        return self.enter_context(_running(command, settings, folder / "output"))

    def _wait(self, is_done: Callable[[], object], timeout: float) -> int | None:
        """Returns the program's exit code, if it has ended."""
        program = self._program = self._program or self._start()
        deadline = time.monotonic() + timeout
        while program.poll() is None and time.monotonic() < deadline and not is_done():
            time.sleep(script_prelude.POLL)
        return program.returncode

    def is_ready(self, timeout: float) -> bool:
        is_ready = partial(take, self._folder, script_prelude.READY)
        return self._wait(is_ready, timeout) is None and bool(is_ready())

    def run(self, order: Order, timeout: float) -> Measured:
        put(self._folder, script_prelude.ORDER, order)
        report = partial(take, self._folder, script_prelude.MEASURED)
        # A launcher, such as torchrun, may take long to notice that its ranks have ended.
        status = self._wait(lambda: (found := report()) and found.is_complete, timeout)
        output = _last_output(self._folder)
        log(f"the trial's output ended with:\n{output}")
        measured: Measured | None = report()
        if measured and (measured.is_complete or status == 0):
            return measured
        if status is None:
            raise _ran_out(timeout)
        if not status:
            return Measured()
        how = f"{'crashed, ended' if status < 0 else 'exited'} {process_tree.describe_exit(status)}"
        errors = _ERROR.findall(output) if status > 0 else []
        raise TrialFailed(_reason((errors or [how])[-1]), output)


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


def _reason(error: str) -> str:
    return error.removeprefix("NoGraphWarning: ")[:_LONGEST_REASON]


def _ran_out(timeout: float) -> TrialFailed:
    return TrialRanOut(f"it had not finished after {duration(timeout)}")


def _last_output(folder: Path) -> str:
    with open(folder / "output", "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _LAST_BYTES))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_LAST_LINES:])
