"""The command line's grammar."""

import argparse
import re
from typing import Any

from truelap._version import VERSION

_DURATION = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\w*)\s*", re.IGNORECASE)
_SECONDS_IN = {"": 1, "s": 1, "sec": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "min": 60}


def seconds(text: str) -> float:
    found = _DURATION.fullmatch(text)
    if not found or found[2].lower() not in _SECONDS_IN:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 0.5, 2s or 200ms")
    return float(found[1]) * _SECONDS_IN[found[2].lower()]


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
        '''-s "import torch; x = torch.randn(2048, 2048, device='cuda')" \\\n    "x @ x"''',
    )
    time.usage = "truelap time [options] STMT"
    time.add_argument("statements", metavar="STMT", nargs="+", help="the code to time")
    time.add_argument(
        "-s", "--setup", action="append", default=[], help="code to run once, first; may repeat"
    )
    time.add_argument(
        "--before-each", metavar="CODE", help="code to run before every call, outside the clocks"
    )
    time.add_argument("--name", help="the result's name (default: the statement)")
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

    _command(commands, "demo", "time built-in workloads on the best device here", "-o demo.json")
    _command(commands, "doctor", "show devices and check the clocks on known durations", "")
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
