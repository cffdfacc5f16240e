"""The flags that several commands share."""

import shlex
from argparse import REMAINDER, Action, ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from truelap.cli import values

TOLERANCE_HELP = "the mean relative error allowed in outputs (default: by their dtype)"
CLOCK_HELP = "which time to compare (default: device if the GPU is the limit, else wall)"
EXPORTS = {
    "perfetto": "export timelines for ui.perfetto.dev",
    "github": "export for github-action-benchmark",
    "bencher": "export for Bencher",
}
TRACKERS = ("github", "bencher")  # the exports for services that track benchmarks over time
MATMUL = '''-s "import torch; x = torch.randn(2048, 2048, device='cuda')" \\\n    "x @ x"'''


def add_text(parser: ArgumentParser, *names: str, **settings: Any) -> Action:
    """Add an argument that is code or a name, and so need not be ASCII."""
    return parser.add_argument(*names, type=values.unicode_text, **settings)


def add_count(parser: ArgumentParser, flag: str, purpose: str, default: int | None = None) -> None:
    purpose += "" if default is None else f" (default: {default})"
    parser.add_argument(flag, type=values.count, metavar="N", default=default, help=purpose)


def add_duration(parser: ArgumentParser, flag: str, purpose: str, default: str) -> None:
    purpose += f" (default: {default})"
    parser.add_argument(flag, type=values.seconds, metavar="TIME", default=default, help=purpose)


def add_factory(parser: ArgumentParser, returns: str) -> None:
    parser.usage = f"{parser.prog} [options] FILE.py:FACTORY"
    parser.add_argument("target", metavar="FILE.py:FACTORY", help=f"FACTORY() returns {returns}")
    add_text(parser, "--name", help="the result's name")


def add_statements(parser: ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [options] STMT"
    add_text(parser, "statements", metavar="STMT", nargs="+", help="the code to time")


def add_program(parser: ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [options] SCRIPT|-m MODULE [ARGS]"
    add_text(parser, "--name", help="the result's name")
    add_rest = partial(parser.add_argument, nargs=REMAINDER)
    add_rest("-m", dest="module", help="run a module instead of a script, as `python -m` does")
    add_rest("program", metavar="SCRIPT [ARGS]", help="a Python script, and its own arguments")


def add_share_gpus(parser: ArgumentParser) -> None:
    parser.add_argument("--share", action="store_true", help="allow more ranks than GPUs")


def exports(parser: ArgumentParser, *formats: str) -> None:
    for name in formats:
        parser.add_argument(f"--{name}", metavar="FILE", help=EXPORTS[name])


def add_code_options(parser: ArgumentParser) -> list[Action]:
    add = partial(add_text, parser)
    purpose = "code to run once, before the statements; may repeat"
    return [
        add("-s", "--setup", action="append", default=[], help=purpose),
        add("--before-each", metavar="CODE", help="code to run, untimed, before every call"),
        add("--name", action="append", help="a name for each statement (default: its text)"),
    ]


def program_in(arguments: Namespace) -> tuple[list[str], str]:
    """The arguments to give Python to run the user's program, and a name for the result."""
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if arguments.steps is not None and arguments.steps < 1:
        raise ValueError(f"--steps must be 1 or more, not {arguments.steps}")
    if arguments.module is not None:
        if not (words := [*arguments.module, *arguments.program]):
            raise ValueError("-m needs the name of a module")
        return ["-m", *words], arguments.name or words[0]
    if not words:
        raise ValueError(
            f"give a script, as in `truelap {arguments.command} train.py`, or -m and a module"
        )
    script = Path(words[0]).expanduser()
    if not script.exists():
        hint = "; leave out the word python" if script.name.startswith("python") else ""
        raise FileNotFoundError(f"there is no file {shlex.quote(words[0])}{hint}")
    first = str(script) if words[0].startswith("~") else words[0]
    first = f"./{first}" if first.startswith("-") else first
    return [first, *words[1:]], arguments.name or script.resolve().name
