"""The command line's grammar, put together from the files in cli/commands/."""

import argparse
import pkgutil
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from truelap._version import VERSION
from truelap.cli import commands
from truelap.cli.command import Command
from truelap.cli.failures import WRONG_USAGE
from truelap.cli.terminal import complain
from truelap.core.units import sentence
from truelap.render.text import WIDTH

_VERBOSE = ("-v", "--verbose")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        width = min(WIDTH, shutil.get_terminal_size().columns) - 2
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=width)
        super().__init__(formatter_class=formatter, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        complain(f"{message}; see `{self.prog} --help`")
        sys.exit(WRONG_USAGE)


def command_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(commands.__path__)]


def command_named(name: str) -> Command:
    found: Command = import_module(f"{commands.__name__}.{name}").COMMAND
    return found


def build_parser(words: Sequence[str] = (), form: Command | None = None) -> argparse.ArgumentParser:
    """The parser of all commands or, to start quicker, only of the one that `words` name.

    `form` stands in for that one.
    """
    parser = _Parser(
        prog="truelap",
        description="How long GPU code really takes, why, and whether another version is faster.",
        epilog="example:\n  truelap demo -o report.html",
    )
    parser.add_argument("--version", action="version", version=f"truelap {VERSION}")
    _add_verbose(parser, default=False)
    names, first = command_names(), [word for word in words if word not in _VERBOSE][:1]
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in first if first and first[0] in names else names:
        purpose, example, add_flags, *_ = form or command_named(name)
        epilog = f"example:\n  truelap {name} {example}"
        sub = subparsers.add_parser(
            name, help=purpose, description=sentence(purpose), epilog=epilog
        )
        saves = "save the results as .json, .html, .md or .csv; may repeat"
        sub.add_argument("-o", "--output", metavar="FILE", action="append", default=[], help=saves)
        _add_verbose(sub, default=argparse.SUPPRESS)  # so that a -v before the command survives
        add_flags(sub)
    return parser


def _add_verbose(parser: argparse.ArgumentParser, default: object) -> None:
    purpose = "log each stage, and every error that truelap recovers from"
    parser.add_argument(*_VERBOSE, action="store_true", default=default, help=purpose)
