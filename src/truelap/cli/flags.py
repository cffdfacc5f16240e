"""The flags that several commands share."""

import argparse
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from truelap.cli import values
from truelap.cli.destinations import EXPORTS

TOLERANCE = "the mean relative error allowed (default: the dtype's)"
CLOCK = "the clock to judge on (default: device if the GPU is the limit, else wall)"
TRACKERS = ("github", "bencher")
MATMUL = '''-s "import torch; x = torch.randn(2048, 2048, device='cuda')" \\\n    "x @ x"'''


def a_count(parser: ArgumentParser, flag: str, purpose: str, default: int | None = None) -> None:
    purpose += "" if default is None else f" (default: {default})"
    parser.add_argument(flag, type=values.count, metavar="N", default=default, help=purpose)


def a_duration(parser: ArgumentParser, flag: str, purpose: str, default: str) -> None:
    purpose += f" (default: {default})"
    parser.add_argument(flag, type=values.seconds, metavar="TIME", default=default, help=purpose)


def takes_a_factory(parser: ArgumentParser, made: str) -> None:
    parser.usage = f"{parser.prog} [options] FILE.py:FACTORY"
    parser.add_argument("target", metavar="FILE.py:FACTORY", help=f"FACTORY() returns {made}")
    parser.add_argument("--name", help="the result's name")


def takes_statements(parser: ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [options] STMT"
    parser.add_argument("statements", metavar="STMT", nargs="+", help="the code to time")


def takes_a_program(parser: ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [options] SCRIPT|-m MODULE [ARGS]"
    parser.add_argument("--name", help="the result's name")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module instead")
    parser.add_argument(
        "program",
        metavar="SCRIPT [ARGS]",
        nargs=argparse.REMAINDER,
        help="all that follows the script is its own",
    )


def may_share(parser: ArgumentParser) -> None:
    parser.add_argument("--share", action="store_true", help="allow more ranks than GPUs")


def exports(parser: ArgumentParser, *formats: str) -> None:
    for name in formats:
        parser.add_argument(f"--{name}", metavar="FILE", help=EXPORTS[name])


def code_options(add: Callable[..., object]) -> None:
    add("-s", "--setup", action="append", default=[], help="code to run once, first; may repeat")
    add("--before-each", metavar="CODE", help="code to run before every call, outside the clocks")
    add("--name", action="append", help="a name for each statement (default: its text)")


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
