"""The command line's grammar."""

import argparse
import shutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from truelap._version import VERSION
from truelap.cli.destinations import EXPORTS
from truelap.cli.failures import WRONG_USAGE
from truelap.cli.terminal import complain
from truelap.cli.values import axis, count, counts, seconds, share, tolerance
from truelap.core.units import sentence
from truelap.features.cold.result import CACHES
from truelap.features.timing.result import CLOCKS
from truelap.render.layout import WIDTH

_TOLERANCE = "the mean relative error allowed (default: the dtype's)"
_CLOCK = "what to judge on (default: device if the GPU sets the pace, else wall)"
_TRACKERS = ("github", "bencher")
_MATMUL = '''-s "import torch; x = torch.randn(2048, 2048, device='cuda')" \\\n    "x @ x"'''


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        width = min(WIDTH, shutil.get_terminal_size().columns) - 2
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=width)
        super().__init__(formatter_class=formatter, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        complain(f"{message}; see `{self.prog} --help`")
        sys.exit(WRONG_USAGE)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="truelap",
        description="How long GPU code really takes, why, and whether another version is faster.",
        epilog="example:\n  truelap demo -o report.html",
    )
    parser.add_argument("--version", action="version", version=f"truelap {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (add_options, purpose, example) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=purpose,
            description=sentence(purpose),
            epilog=f"example:\n  truelap {name} {example}",
        )
        command.add_argument(
            "-o",
            "--output",
            metavar="FILE",
            action="append",
            default=[],
            help="save as .json, .html, .md or .csv; may repeat",
        )
        add_options(command)
    return parser


def _time(parser: argparse.ArgumentParser) -> None:
    _takes_statements(parser)
    add_timing_options(parser)
    _count(parser, "--processes", "repeat in N new processes, for diff", 1)
    _duration(parser, "--timeout", "when to end each of those", "60min")
    parser.add_argument("--plot", metavar="FILE", help="draw a sweep as .png or .svg")
    _exports(parser, *EXPORTS)


def _cold(parser: argparse.ArgumentParser) -> None:
    _takes_statements(parser)
    _code_options(parser.add_argument)
    parser.add_argument(
        "--caches",
        choices=CACHES,
        default="current",
        help="compile caches: a copy of yours (default), none, or filled by an earlier run",
    )
    _count(parser, "--calls", "calls to show one by one", 5)
    _duration(parser, "--timeout", "when to end the process", "10min")
    _exports(parser, *_TRACKERS)


def _verify(parser: argparse.ArgumentParser) -> None:
    _takes_a_factory(parser, "(fn, args)")
    add = parser.add_argument
    add("--reference", metavar="NAME", help="the function in FILE to compare with")
    add("--devices", "--device", metavar="LIST", help="such as cpu,cuda:1 (default: all)")
    add("--device-arg", metavar="NAME", help="fn's keyword for a GPU's index")
    add("--tolerance", type=tolerance, metavar="ERROR", help=_TOLERANCE)
    _duration(parser, "--budget", "the most to spend on each time", "0.3s")
    add("--plot", metavar="FILE", help="draw values and errors as .png or .svg")


def _run(parser: argparse.ArgumentParser) -> None:
    _count(parser, "--steps", "end the script after N steps")
    _exports(parser, *EXPORTS)
    _takes_a_program(parser)


def _scale(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=counts, metavar="LIST", required=True, help="such as 1,2,4")
    _count(parser, "--steps", "steps at each size", 100)
    add("--lap", metavar="NAME", help="time this lap instead of the steps")
    add(
        "--scaling",
        choices=("strong", "weak"),
        help="whether ranks share one batch or each has its own (default: as observed)",
    )
    _count(parser, "--threads", "for each rank, at every size")
    add("--project", type=counts, metavar="LIST", default=[], help="sizes to predict")
    _duration(parser, "--timeout", "how long all ranks may stand still", "5min")
    _may_share(parser)
    _exports(parser, *_TRACKERS)
    _takes_a_program(parser)


def _loader(parser: argparse.ArgumentParser) -> None:
    _takes_a_factory(parser, "a loader, or (loader, step)")
    parser.add_argument(
        "--workers", type=counts, metavar="LIST", help="try only these counts, such as 0,2,4"
    )
    _duration(parser, "--budget", "the most to spend", "60s")


def _diff(parser: argparse.ArgumentParser) -> None:
    parser.usage, add = "truelap diff [options] OLD NEW", parser.add_argument
    add("sides", metavar="OLD NEW", nargs="*", help="each a file, folder or pattern")
    for side in ("old", "new"):
        purpose = f"several {side} files"
        add(f"--{side}", metavar="FILE", nargs="+", action="extend", default=[], help=purpose)
    purpose = "the slowdown that fails (default: 5%%)"
    add("--fail-above", type=share, metavar="SHARE", default=0.05, help=purpose)
    add("--clock", choices=CLOCKS, help=_CLOCK)


def _demo(parser: argparse.ArgumentParser) -> None:
    _exports(parser, *EXPORTS)


def _doctor(parser: argparse.ArgumentParser) -> None:
    _count(parser, "--ranks", "also time all-reduce on N ranks")
    _may_share(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a file, folder or pattern")
    _count(parser, "--rank", "show this rank of a job alone")
    parser.add_argument("--plot", metavar="FILE", help="draw the first as .png or .svg")
    _exports(parser, *EXPORTS)


_COMMANDS = {
    "time": (_time, "time a Python statement, or compare several", _MATMUL),
    "cold": (_cold, "show where a statement's first call goes, in a new process", _MATMUL),
    "verify": (_verify, "check a function's result on every device", "model.py:make --plot e.png"),
    "run": (_run, "split an unchanged script's step into phases", "--steps 100 train.py --lr 0.1"),
    "scale": (
        _scale,
        "run a script at several numbers of ranks",
        "--ranks 1,2 train.py",
    ),
    "loader": (_loader, "find a DataLoader's best settings", "train.py:make --workers 0,2,4"),
    "diff": (_diff, "fail if saved results regressed", "old.json new.json -o pr.md"),
    "demo": (_demo, "time built-in workloads on the best device here", "-o demo.html"),
    "doctor": (_doctor, "show devices and their ceilings, and check the clocks", "--ranks 2"),
    "report": (_report, "show, merge or convert saved results", "a.json b.json -o both.html"),
}


def _count(
    parser: argparse.ArgumentParser, flag: str, purpose: str, default: int | None = None
) -> None:
    purpose += f" (default: {default})" * (default is not None)
    parser.add_argument(flag, type=count, metavar="N", default=default, help=purpose)


def _duration(parser: argparse.ArgumentParser, flag: str, purpose: str, default: str) -> None:
    purpose += f" (default: {default})"
    parser.add_argument(flag, type=seconds, metavar="TIME", default=default, help=purpose)


def _takes_a_factory(parser: argparse.ArgumentParser, made: str) -> None:
    parser.usage = f"{parser.prog} [options] FILE.py:FACTORY"
    parser.add_argument("target", metavar="FILE.py:FACTORY", help=f"FACTORY() returns {made}")
    parser.add_argument("--name", help="the result's name")


def _takes_statements(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [options] STMT"
    parser.add_argument("statements", metavar="STMT", nargs="+", help="the code to time")


def _takes_a_program(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [options] SCRIPT|-m MODULE [ARGS]"
    parser.add_argument("--name", help="the result's name")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module instead")
    parser.add_argument(
        "program",
        metavar="SCRIPT [ARGS]",
        nargs=argparse.REMAINDER,
        help="all that follows the script is its own",
    )


def _may_share(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--share", action="store_true", help="allow more ranks than GPUs")


def _exports(parser: argparse.ArgumentParser, *formats: str) -> None:
    for name in formats:
        parser.add_argument(f"--{name}", metavar="FILE", help=EXPORTS[name])


def _code_options(add: Callable[..., object]) -> None:
    add("-s", "--setup", action="append", default=[], help="code to run once, first; may repeat")
    add("--before-each", metavar="CODE", help="code to run before every call, outside the clocks")
    add("--name", action="append", help="a name for each statement (default: its text)")


def add_timing_options(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Those that the command and the magics share."""
    actions = []

    def add(*flags: str, **settings: Any) -> None:
        actions.append(parser.add_argument(*flags, **settings))

    _code_options(add)
    add("--device", help="cpu, cuda or cuda:N (default: those in use)")
    add(
        "--cache", choices=("warm", "cold"), default="warm", help="cold flushes L2 before each call"
    )
    add("--warmup", type=seconds, metavar="TIME", help="how long (default: until times settle)")
    add("--budget", type=seconds, metavar="TIME", help="the most to spend (1s; 5s to compare)")
    add(
        "--explain",
        action=argparse.BooleanOptionalAction,
        help="roofline, peak memory and a CUDA graph's gain (default: for one statement)",
    )
    add("--flops", metavar="N", help="a call's FLOPs: 2e9, 2G or, with -P, 2*n**3")
    add("--nbytes", metavar="N", help="the bytes it moves, as in 64MB")
    add("--items", metavar="N", help="with -P, the items it handles")
    add("--sustain", type=seconds, metavar="TIME", help="also run this long: clock, power, energy")
    add("--threads", type=count, metavar="N", default=1, help="also call from N threads at once")
    add("--methods", action="store_true", help="show what each common way of timing reads")
    add(
        "-P",
        dest="axes",
        type=axis,
        action="append",
        metavar="NAME=A,B",
        help="sweep a variable of the setup and the statements; may repeat",
    )
    add("--clock", choices=CLOCKS, help=_CLOCK)
    add("--band", type=share, metavar="SHARE", help="what counts as equivalent (default: 1%%)")
    add("--no-check", dest="check", action="store_false", help="do not compare the outputs")
    add("--tolerance", type=tolerance, metavar="ERROR", help=_TOLERANCE)
    return actions
