"""The `truelap` command: parse, call, show."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from truelap.cli import destinations, terminal
from truelap.cli.failures import INTERRUPTED, WRONG_USAGE, Failure, blaming_usage, reporting
from truelap.cli.parser import build_parser
from truelap.system import foreground


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    arguments.words = list(sys.argv[1:] if argv is None else argv)
    if arguments.command is None:
        parser.print_help()
        return WRONG_USAGE
    try:
        status = _carry_out(arguments)
    except Failure as failure:
        terminal.complain(str(failure), failure.traceback)
        status = failure.exit_code
    except KeyboardInterrupt:
        terminal.complain("interrupted")
        status = INTERRUPTED
    return foreground.die_of(-status) if status < 0 else status


def _carry_out(arguments: Namespace) -> int:
    """It imports late, so that `truelap run` starts its script at once."""
    with blaming_usage():
        wanted = destinations.asked_for(arguments)
    if arguments.command == "run":
        from truelap.cli.launch import run_program

        return run_program(arguments, wanted)
    from truelap.cli.handlers import COMMANDS

    with terminal.Screen(sys.stdout) as screen:
        results, status = COMMANDS[arguments.command](arguments, screen)
    with reporting(status):
        destinations.write((output, results) for output in wanted)
        screen.require_shown()
    return status
