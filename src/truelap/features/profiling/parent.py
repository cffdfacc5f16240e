"""`truelap profile`: an unchanged script, which is stopped once a few steps are profiled."""

import pickle
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from truelap.core.units import plural
from truelap.features.profiling.result import Profile
from truelap.features.training.script import StepLimit, variables
from truelap.system import foreground
from truelap.system.process_tree import describe_exit
from truelap.watching.startup import boot
from truelap.watching.startup.run_folder import STOPPED

# The files that a process leaves: its profile, or else an error or the number of its steps.
PROFILE, EXCUSE = ".profile", ".excuse"
EXPLAIN = "explain"  # a file that asks the processes for the limits of kernels
_STEPS_NEEDED = 8  # if steps are steady from the second on


def profile(
    words: Sequence[str], name: str, skip: int, explain: bool
) -> tuple[list[Profile], int, str]:
    """Run Python with `words`. Returns the profiles, the exit status, and why there may be none."""
    with tempfile.TemporaryDirectory(prefix="truelap-", ignore_cleanup_errors=True) as made:
        folder, limit = Path(made), StepLimit(Path(made))
        if explain:
            (folder / EXPLAIN).touch()
        settings = variables(folder, skip) | {boot.WATCHER: f"{__package__}.live"}
        with foreground.running([sys.executable, *words], settings) as program:
            status = foreground.wait(program, limit.enforce)
        status = 0 if any(folder.glob(f"*{STOPPED}")) else status
        # The folder is private, so unpickling is safe.
        found = [pickle.loads(path.read_bytes()) for path in folder.glob(f"*{PROFILE}")]
        excuses = [path.read_text("utf-8") for path in folder.glob(f"*{EXCUSE}")]
    found.sort(key=lambda each: (len(each.name), each.name))
    named = [replace(each, name=", ".join(filter(None, (name, each.name)))) for each in found]
    return named, status, _why_not(name, excuses, status, skip)


def _why_not(name: str, excuses: list[str], status: int, skip: int) -> str:
    if errors := [excuse for excuse in excuses if not excuse.isdecimal()]:
        return f"profiling failed with an error of truelap's own ({errors[0]}); -v shows more"
    ended = f"{name} ended" + (f" ({describe_exit(status)})" if status else "")
    if excuses:
        steps = plural(max(map(int, excuses)) + 1, "step")
        return f"{ended} after {steps}, and a profile needs at least {skip + _STEPS_NEEDED}"
    return (
        f"{ended}, and no steps were seen: no loop called a PyTorch module or ran a backward pass. "
        "To profile one call, use truelap.profile or `truelap time --profile`"
    )
