"""`truelap run`: an unchanged program, watched from a parent that outlives it."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from truelap.core.log import tolerating
from truelap.features.training.result import Run
from truelap.system import foreground, process_tree, rank_identity
from truelap.system.process_tree import describe_exit
from truelap.watching.journal import Journal, ProcessFacts
from truelap.watching.startup import boot, run_folder
from truelap.watching.startup.run_folder import JOURNAL, STOPPED

# Seconds without a journal entry, after --steps has stopped a loop, until the program is ended:
_TO_CLEAN_UP = 60.0  # while a stopped process still runs, as it may be saving a checkpoint
_TO_NOTICE = 10.0  # once all stopped processes have exited, for their parent to notice
_SOONEST_REFRESH, _LATEST_REFRESH = 5.0, 60.0  # seconds; in between, a quarter of the run's age
_PAUSE_PER_COST = 20  # times what a refresh took, which is seconds for a long run of many ranks


def run(
    words: Sequence[str],
    name: str,
    named: bool,
    steps: int | None,
    meanwhile: Callable[[], object],
    so_far: Callable[[list[Run]], object] | None = None,
    more_variables: Mapping[str, str] | None = None,
) -> tuple[list[Run], int]:
    """Run Python with the arguments `words`. Returns its processes' results and its exit status.

    `meanwhile` is called once the program has started, and `so_far` now and then with the results
    up to then. Unless the user has `named` the run, a child process's result takes the name of its
    own script.
    """

    def name_of(facts: ProcessFacts) -> str:
        is_another_script = facts.pid != program.pid and facts.script.endswith(".py")
        return facts.script if is_another_script and not named else name

    def refresh() -> None:
        if so_far and (journals := run_folder.journals(folder, {}, is_running=True)):
            so_far([replace(each, running=True) for each in summarised(journals, name_of)])

    def look(pid: int) -> None:
        limit.enforce(pid)
        now_and_then()

    with tempfile.TemporaryDirectory(prefix="truelap-", ignore_cleanup_errors=True) as made:
        folder = Path(made)
        limit, now_and_then = StepLimit(folder), _NowAndThen(refresh)
        settings = {**variables(folder, steps), **(more_variables or {})}
        with foreground.running([sys.executable, *words], settings) as program:
            from truelap.features.training.processes import summarised

            meanwhile()
            status = foreground.wait(program, look)
        status = 0 if limit.enforced else status
        stopped = any(folder.glob(f"*{STOPPED}")) and not status
        journals = run_folder.journals(folder, {program.pid: status})

    # Even a rank that failed before it wrote anything has a result, which says so.
    empty = Journal(ProcessFacts(rank=rank_identity.from_environment(), status=status))
    ended = f"by --steps {steps}" if stopped else describe_exit(status)
    crashed = status not in (0, -signal.SIGINT, 128 + signal.SIGINT)
    runs = summarised(journals or [empty], name_of)
    return [replace(r, ended=ended, hit_step_limit=stopped, crashed=crashed) for r in runs], status


class _NowAndThen:
    """Does an action at growing intervals, and so seldom that the program keeps its cores."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._began = action, time.monotonic()
        self._due = self._began + _SOONEST_REFRESH

    def __call__(self) -> None:
        if (began := time.monotonic()) < self._due:
            return
        with tolerating("refreshing the saved files"):  # the final results may still be saved
            self._action()
        now = time.monotonic()
        pause = min(max(_SOONEST_REFRESH, (now - self._began) / 4), _LATEST_REFRESH)
        self._due = now + max(pause, _PAUSE_PER_COST * (now - began))


def variables(folder: Path, steps: int | None) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (boot.SITE, os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": path, boot.FOLDER: str(folder), boot.STEPS: str(steps or "")}


class StepLimit:
    """Ends a program that outlasts --steps: it caught SystemExit, or waits for a stopped child."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written, self._since = folder, -1, 0.0
        self.enforced = False

    def enforce(self, pid: int) -> None:
        if not (stopped := [int(path.stem) for path in self._folder.glob(f"*{STOPPED}")]):
            return
        written = sum(path.stat().st_size for path in self._folder.glob(f"*{JOURNAL}"))
        if written != self._written:
            self._written, self._since = written, time.monotonic()
        patience = _TO_CLEAN_UP if any(map(process_tree.is_running, stopped)) else _TO_NOTICE
        if time.monotonic() - self._since > patience:
            self.enforced = True
            process_tree.end_tree(pid)
