"""The command line's grammar."""

import argparse
from collections.abc import Callable
from typing import Any

from truelap._version import VERSION
from truelap.cli.values import axis, counts, seconds, share
from truelap.results.cold import CACHES
from truelap.results.timing import CLOCKS

_TOLERANCE = "the mean relative error allowed (default: the dtype's)"
_CLOCK = "what to judge on (default: device if the GPU sets the pace, else wall)"
_MATMUL = '''-s "import torch; x = torch.randn(2048, 2048, device='cuda')" \\\n    "x @ x"'''


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="truelap",
        description="How long GPU code really takes.",
        epilog="example: truelap demo",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"truelap {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    parser.set_defaults(processes=1, plot=None, github=None, bencher=None)
    parser.set_defaults(sides=[], old=[], new=[], files=[], status=None, shown=None)

    time = _command(commands, "time", "time a Python statement, or compare several", _MATMUL)
    _takes_statements(time)
    add_timing_options(time)
    time.add_argument(
        "--processes", type=int, metavar="N", default=1, help="repeat in N new processes, for diff"
    )
    time.add_argument(
        "--timeout",
        type=seconds,
        metavar="TIME",
        default=3600.0,
        help="when to end each of those (default: 60min)",
    )
    time.add_argument("--plot", metavar="FILE", help="draw a sweep as .png or .svg")
    _exports(time)

    cold = _command(
        commands,
        "cold",
        "show where a statement's first call goes, in a new process",
        _MATMUL,
    )
    _takes_statements(cold)
    _code_options(cold.add_argument)
    cold.add_argument(
        "--caches",
        choices=CACHES,
        default="current",
        help="compile caches: a copy of yours (default), none, or filled by an earlier run",
    )
    cold.add_argument(
        "--calls", type=int, metavar="N", default=5, help="calls to show one by one (default: 5)"
    )
    cold.add_argument(
        "--timeout",
        type=seconds,
        metavar="TIME",
        default=600.0,
        help="when to end the process (default: 10min)",
    )

    verify = _command(
        commands,
        "verify",
        "check a function's result on every device",
        "model.py:make --plot e.png",
    )
    verify.add_argument("target", metavar="FILE.py:FACTORY", help="FACTORY() returns (fn, args)")
    verify.add_argument("--reference", metavar="NAME", help="the function in FILE to compare with")
    verify.add_argument("--devices", metavar="LIST", help="such as cpu,cuda:1 (default: all)")
    verify.add_argument("--device-arg", metavar="NAME", help="fn's keyword for a GPU's index")
    verify.add_argument("--tolerance", type=float, metavar="ERROR", help=_TOLERANCE)
    verify.add_argument("--name", help="the result's name")
    verify.add_argument(
        "--budget", type=seconds, metavar="TIME", default=0.3, help="for each time (default: 0.3s)"
    )
    verify.add_argument("--plot", metavar="FILE", help="draw values and errors as .png or .svg")

    run = _command(
        commands,
        "run",
        "split an unchanged script's step into phases",
        "--steps 100 train.py --lr 0.1",
    )
    run.add_argument("--steps", type=int, metavar="N", help="end the script after N steps")
    _takes_a_program(run)

    scale = _command(
        commands,
        "scale",
        "run an unchanged script at several numbers of ranks",
        "--ranks 1,2,4 train.py",
    )
    scale.add_argument("--ranks", type=counts, metavar="LIST", required=True, help="such as 1,2,4")
    scale.add_argument(
        "--steps", type=int, metavar="N", default=100, help="steps at each size (default: 100)"
    )
    scale.add_argument("--lap", metavar="NAME", help="time this lap instead of the steps")
    scale.add_argument(
        "--scaling",
        choices=("strong", "weak"),
        help="whether ranks share one batch or each has its own (default: as observed)",
    )
    scale.add_argument("--threads", type=int, metavar="N", help="for each rank, at every size")
    scale.add_argument(
        "--project", type=counts, metavar="LIST", default=[], help="sizes to predict"
    )
    scale.add_argument(
        "--timeout",
        type=seconds,
        metavar="TIME",
        default=300.0,
        help="how long all ranks may stand still (default: 5min)",
    )
    _may_share(scale)
    _takes_a_program(scale)

    loader = _command(
        commands, "loader", "find a DataLoader's best settings", "train.py:make --workers 0,2,4"
    )
    loader.add_argument(
        "target", metavar="FILE.py:FACTORY", help="FACTORY() returns a loader, or (loader, step)"
    )
    loader.add_argument(
        "--workers", type=counts, metavar="LIST", help="try only these counts, such as 0,2,4"
    )
    loader.add_argument(
        "--budget", type=seconds, metavar="TIME", default=60.0, help="the most to spend (60s)"
    )
    loader.add_argument("--name", help="the result's name")

    diff = _command(
        commands, "diff", "fail if saved results regressed", "old.json new.json -o pr.md"
    )
    diff.usage = "truelap diff [options] OLD NEW"
    diff.add_argument("sides", metavar="OLD NEW", nargs="*", help="each a file, folder or pattern")
    for side in ("old", "new"):
        diff.add_argument(
            f"--{side}",
            metavar="FILE",
            nargs="+",
            action="extend",
            default=[],
            help=f"several {side} files",
        )
    diff.add_argument(
        "--fail-above",
        type=share,
        metavar="SHARE",
        default=0.05,
        help="the slowdown that fails (default: 5%%)",
    )
    diff.add_argument("--clock", choices=CLOCKS, help=_CLOCK)

    _command(commands, "demo", "time built-in workloads on the best device here", "-o demo.json")
    doctor = _command(
        commands, "doctor", "show devices and their ceilings, and check the clocks", ""
    )
    doctor.add_argument("--ranks", type=int, metavar="N", help="also time all-reduce on N ranks")
    _may_share(doctor)
    report = _command(
        commands, "report", "show, merge or convert saved results", "a.json b.json -o both.csv"
    )
    report.add_argument("files", metavar="FILE", nargs="+", help="results saved as JSON")
    report.add_argument("--rank", type=int, metavar="N", help="show this rank of a job alone")
    _exports(report)
    return parser


def _command(commands: Any, name: str, purpose: str, example: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=purpose,
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        epilog=f"example:\n  truelap {name} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        action="append",
        default=[],
        help="save as .json, .html, .md or .csv; may repeat",
    )
    return parser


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


def _exports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--github", metavar="FILE", help="export for github-action-benchmark")
    parser.add_argument("--bencher", metavar="FILE", help="export for Bencher")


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
    add("--threads", type=int, metavar="N", default=1, help="also call from N threads at once")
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
    add("--tolerance", type=float, metavar="ERROR", help=_TOLERANCE)
    return actions
