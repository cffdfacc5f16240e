import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from truelap.cli import files, flags, values
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import blaming_child, blaming_usage
from truelap.cli.terminal import Screen
from truelap.features.loaders import api, tuner
from truelap.results.base import Result


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_factory(parser, "a DataLoader, or (loader, step), where step(batch) uses a batch")
    purpose = "try only these numbers of workers, such as 0,2,4"
    parser.add_argument("--workers", type=values.counts, metavar="LIST", help=purpose)
    flags.add_duration(parser, "--budget", "the most time to spend", "60s")


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        path, factory = files.split_target(arguments.target)
        counts = api.checked_counts(arguments.budget, arguments.workers)
    make, name = partial(_make_loader, path, factory), arguments.name or f"{path.name}:{factory}"
    with blaming_child():
        return shown(screen, [tuner.run(make, arguments.budget, counts, name)])


def _make_loader(path: Path, factory: str) -> tuple[Any, Any]:
    """Import the user's file and call its factory. This runs in the trials' child process."""
    sys.argv[:] = [str(path)]
    made = files.function_in(files.import_script(path), factory)()
    loader, step = made if isinstance(made, (tuple, list)) and len(made) == 2 else (made, None)
    try:
        api.require_loader_and_step(loader, step)
    except TypeError as error:
        wanted = f"{factory}() must return a DataLoader, or (loader, step)"
        raise TypeError(f"{wanted}: {error}") from None
    return loader, step


def _any_trial_ran(results: Sequence[Result]) -> bool:
    return any(result.ok for result in results)


_PURPOSE = "find a DataLoader's best settings"
_EXAMPLE = "train.py:make --workers 0,2,4"
COMMAND = Command(_PURPOSE, _EXAMPLE, _add_flags, _handle, has_measured=_any_trial_ran)
