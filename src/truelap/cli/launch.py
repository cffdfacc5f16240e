"""`truelap run`. The script starts before most of truelap has loaded."""

import shlex
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from truelap.cli.failures import blaming_usage
from truelap.experiments import run
from truelap.results.base import Result


def program_in(arguments: Namespace) -> tuple[list[str], str]:
    """Python's arguments, and a name for the result."""
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if arguments.steps is not None and arguments.steps < 1:
        raise ValueError(f"--steps must be 1 or more, not {arguments.steps}")
    if arguments.module is not None:
        if not (words := [*arguments.module, *arguments.program]):
            raise ValueError("-m needs the name of a module")
        return ["-m", *words], arguments.name or words[0]
    if not words:
        raise ValueError("give a script, as in `truelap run train.py`, or -m and a module")
    script = Path(words[0]).expanduser()
    if not script.exists():
        hint = "; leave out the word python" if script.name.startswith("python") else ""
        raise FileNotFoundError(f"there is no file {shlex.quote(words[0])}{hint}")
    first = str(script) if words[0].startswith("~") else words[0]
    first = f"./{first}" if first.startswith("-") else first
    return [first, *words[1:]], arguments.name or script.resolve().name


def run_program(arguments: Namespace, progress: Callable[[str], None]) -> list[Result]:
    with blaming_usage():
        words, name = program_in(arguments)
    outcome = run.run(words, name, arguments.steps, lambda: import_module("truelap.report.export"))
    arguments.status = outcome.status
    return list(outcome.runs)
