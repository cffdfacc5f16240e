from argparse import ArgumentParser, Namespace

from truelap.cli import files, flags, values
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import blaming_usage
from truelap.cli.terminal import Screen
from truelap.core.estimate import CLOCKS
from truelap.features.profiling.changes.analysis import between_profiles
from truelap.features.regression.analysis import diff


def _add_flags(parser: ArgumentParser) -> None:
    parser.usage, add = "truelap diff [options] OLD NEW", parser.add_argument
    add("sides", metavar="OLD NEW", nargs="*", help="saved results: each a file, folder or pattern")
    for side in ("old", "new"):
        purpose = f"several files of {side} results, in place of {side.upper()}"
        add(f"--{side}", metavar="FILE", nargs="+", action="extend", default=[], help=purpose)
    purpose = "fail above this slowdown (default: 5%%)"
    add("--fail-above", type=values.share, metavar="SHARE", default=0.05, help=purpose)
    add("--clock", choices=CLOCKS, help=flags.CLOCK_HELP)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        sides = [[pattern] for pattern in arguments.sides]
        sides += filter(None, (arguments.old, arguments.new))
        if len(sides) != 2 or len(arguments.sides) == 1:
            raise ValueError("give OLD and NEW or, for several files of each, --old and --new")
        old, new = map(files.results_in, sides)
        if changes := between_profiles(
            *([r for own in side.values() for r in own] for side in (old, new))
        ):
            return shown(screen, changes)
        return shown(screen, [diff(old, new, arguments.fail_above, arguments.clock)])


_PURPOSE = "compare saved results, and fail if the new ones are slower"
COMMAND = Command(_PURPOSE, "old.json new.json -o pr.md", _add_flags, _handle)
