"""`truelap diff`."""

from argparse import ArgumentParser, Namespace

from truelap.cli import files, flags, values
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import blaming_usage
from truelap.cli.terminal import Screen
from truelap.core.estimate import CLOCKS
from truelap.features.regression.analysis import diff


def _add_flags(parser: ArgumentParser) -> None:
    parser.usage, add = "truelap diff [options] OLD NEW", parser.add_argument
    add("sides", metavar="OLD NEW", nargs="*", help="each a file, folder or pattern")
    for side in ("old", "new"):
        purpose = f"several {side} files"
        add(f"--{side}", metavar="FILE", nargs="+", action="extend", default=[], help=purpose)
    purpose = "the slowdown that fails (default: 5%%)"
    add("--fail-above", type=values.share, metavar="SHARE", default=0.05, help=purpose)
    add("--clock", choices=CLOCKS, help=flags.CLOCK)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        sides = [[place] for place in arguments.sides] + [
            s for s in (arguments.old, arguments.new) if s
        ]
        if len(sides) != 2 or len(arguments.sides) == 1:
            raise ValueError("give OLD and NEW; for several files a side, use --old and --new")
        old, new = map(files.results_in, sides)
        return shown(screen, [diff(old, new, arguments.fail_above, arguments.clock)])


COMMAND = Command(
    "fail if saved results regressed", "old.json new.json -o pr.md", _add_flags, _handle
)
