"""The `truelap` command: parse the arguments, run a subcommand, and write the files asked for."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing

from truelap._version import VERSION
from truelap.cli import destinations, terminal
from truelap.cli.command import Command
from truelap.cli.failures import INTERRUPTED, WRONG_USAGE, Failure, blaming_usage, reporting
from truelap.cli.parser import build_parser, command_named
from truelap.core.log import VERBOSE, is_logging, log, showing_progress
from truelap.system import foreground


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser(words := sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(words)
    if arguments.command is None:
        parser.print_help()
        return WRONG_USAGE
    command = command_named(arguments.command)
    if form := command.other_form(arguments):
        command, arguments = form, build_parser(words, form).parse_args(words)
    with ExitStack() as cleanup:
        if arguments.verbose and not is_logging():
            os.environ[VERBOSE] = "1"
            cleanup.callback(os.environ.pop, VERBOSE, None)
        try:
            status = _run_command(command, arguments, words)
        except Failure as failure:
            log("the command failed", failure.__context__)
            terminal.complain(str(failure), failure.traceback)
            status = failure.exit_code
        except MemoryError:  # left to Python it exits 1, which from `diff` means a regression
            terminal.complain("the results are too large for memory")
            status = WRONG_USAGE
        except KeyboardInterrupt:
            terminal.complain("interrupted")
            status = INTERRUPTED
    return foreground.die_of(-status) if status < 0 else status


def _run_command(command: Command, arguments: Namespace, words: Sequence[str]) -> int:
    log(f"truelap {VERSION} {arguments.command}, on Python {sys.version.split()[0]}")
    with blaming_usage():
        wanted = arguments.destinations = destinations.asked_for(arguments, words)
    stream = sys.stderr if command.reports_on_stderr else sys.stdout
    with closing(terminal.Screen(stream)) as screen, showing_progress(screen.progress):
        results, status, files = command.handle(arguments, screen)
    with reporting(status):
        files = [(each, results) for each in wanted] if files is None else files
        destinations.write(files, command.has_measured)
        screen.require_shown()
    return status
