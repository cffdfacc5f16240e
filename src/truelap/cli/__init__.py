"""The `truelap` command: parse, call, show."""

from collections.abc import Sequence
from pathlib import Path

from truelap.cli import commands, terminal
from truelap.cli.parser import build_parser
from truelap.report.export import destination, save


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return commands.WRONG_USAGE
    try:
        with commands.blaming_usage():
            for path in arguments.output:
                destination(path)
        # The code being timed may change the working folder.
        outputs = [Path(path).expanduser().absolute() for path in arguments.output]
        results = []
        with terminal.Screen() as screen:
            for result in commands.COMMANDS[arguments.command](arguments, screen.progress):
                results.append(result)
                screen.show(result)
        with commands.blaming_usage():
            for path in outputs:
                save(results, path)
            if screen.error:
                raise OSError(f"cannot show the report: {screen.error.strerror}")
    except commands.Failure as failure:
        terminal.complain(str(failure), failure.traceback)
        return failure.exit_code
    except KeyboardInterrupt:
        terminal.complain("interrupted")
        return commands.INTERRUPTED
    return 0 if arguments.command != "doctor" or commands.healthy(results) else commands.FAILED
