"""The command line's grammar."""

import argparse
import re
from typing import Any

from truelap._version import VERSION
from truelap.experiments.cold import CACHES

_QUANTITY = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\w*)\s*", re.IGNORECASE)
_SECONDS_IN = {"": 1, "s": 1, "sec": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "min": 60}
_SUFFIX = re.compile(r"(?:([kmgtp])(i)?)?(?:b|flops?)?", re.IGNORECASE | re.ASCII)
_MATMUL = '''-s "import torch; x = torch.randn(2048, 2048, device='cuda')" \\\n    "x @ x"'''


def seconds(text: str) -> float:
    found = _QUANTITY.fullmatch(text)
    if not found or found[2].lower() not in _SECONDS_IN:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 0.5, 2s or 200ms")
    return float(found[1]) * _SECONDS_IN[found[2].lower()]


def quantity(text: str) -> float:
    found = _QUANTITY.fullmatch(text)
    suffix = _SUFFIX.fullmatch(found[2]) if found else None
    if not found or not suffix:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount such as 2e9, 2G or 64MiB")
    power = " kmgtp".index((suffix[1] or " ").lower())
    return float(found[1]) * float(1024 if suffix[2] else 1000) ** power


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="truelap",
        description="How long GPU code really takes.",
        epilog="example: truelap demo",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"truelap {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    time = _command(
        commands,
        "time",
        "time a Python statement",
        _MATMUL,
    )
    _takes_code(time)
    time.add_argument("--device", help="cpu, cuda or cuda:N (default: those in use)")
    time.add_argument(
        "--cache", choices=("warm", "cold"), default="warm", help="cold flushes L2 before each call"
    )
    time.add_argument(
        "--warmup", type=seconds, metavar="TIME", help="how long (default: until times settle)"
    )
    time.add_argument(
        "--budget",
        type=seconds,
        metavar="TIME",
        default=1.0,
        help="the most to spend (default: 1s)",
    )
    time.add_argument(
        "--explain",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="find the roofline, peak memory and a CUDA graph's gain; on by default",
    )
    time.add_argument("--flops", type=quantity, metavar="N", help="a call's FLOPs, such as 2e9")
    time.add_argument("--nbytes", type=quantity, metavar="N", help="the bytes it moves, as in 64MB")
    time.add_argument(
        "--sustain", type=seconds, metavar="TIME", help="also run this long: clock, power, energy"
    )
    time.add_argument(
        "--threads", type=int, metavar="N", default=1, help="also call from N threads at once"
    )
    time.add_argument(
        "--methods", action="store_true", help="show what each common way of timing reads"
    )

    cold = _command(
        commands,
        "cold",
        "show where a statement's first call goes, in a new process",
        _MATMUL,
    )
    _takes_code(cold)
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

    _command(commands, "demo", "time built-in workloads on the best device here", "-o demo.json")
    _command(commands, "doctor", "show devices and their ceilings, and check the clocks", "")
    report = _command(
        commands, "report", "show, merge or convert saved results", "a.json b.json -o both.csv"
    )
    report.add_argument("files", metavar="FILE", nargs="+", help="results saved as JSON")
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


def _takes_code(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [options] STMT"
    parser.add_argument("statements", metavar="STMT", nargs="+", help="the code to time")
    parser.add_argument(
        "-s", "--setup", action="append", default=[], help="code to run once, first; may repeat"
    )
    parser.add_argument(
        "--before-each", metavar="CODE", help="code to run before every call, outside the clocks"
    )
    parser.add_argument("--name", help="the result's name (default: the statement)")
