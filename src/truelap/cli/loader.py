"""`truelap loader`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from truelap.cli import files
from truelap.cli.failures import FAILED, WRONG_USAGE, Failure, blaming_usage
from truelap.cli.outcome import Outcome, shown
from truelap.cli.terminal import Screen
from truelap.features.loaders import api as tune
from truelap.features.loaders import remote, tuner


def tune_loader(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        path, factory = files.split_target(arguments.target)
        counts = tune.checked(arguments.budget, arguments.workers)
    start = remote.fresh(__name__, [str(path), factory])
    name = arguments.name or f"{path.name}:{factory}"
    try:
        return shown(screen, [tuner.run(start, arguments.budget, counts, name, screen.progress)])
    except remote.Raised as error:
        if error.traceback:
            raise Failure("the code failed", FAILED, error.traceback) from None
        kind, _, message = str(error).partition(": ")
        if kind in ("TypeError", "ValueError"):
            raise Failure(message, WRONG_USAGE) from None
        raise Failure(str(error), FAILED) from None


def main(started: float, link: str, path: str, factory: str) -> None:
    """The side of the process in which trials run."""

    def subject() -> tuple[Any, Any]:
        sys.argv[:] = [path]
        made = files.function_in(files.import_script(Path(path)), factory)()
        loader, step = made if isinstance(made, (tuple, list)) and len(made) == 2 else (made, None)
        try:
            tune.require_subject(loader, step)
        except TypeError as error:
            wanted = f"{factory}() must return a DataLoader, or (loader, step)"
            raise TypeError(f"{wanted}: {error}") from None
        return loader, step

    remote.serve(subject, int(link))
