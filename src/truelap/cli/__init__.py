"""The `truelap` command: parse, call, show."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from truelap.cli import files, terminal
from truelap.cli.failures import FAILED, INTERRUPTED, WRONG_USAGE, Failure, blaming_usage
from truelap.cli.parser import build_parser
from truelap.results.base import Result
from truelap.system import foreground
from truelap.system.writing import PICTURES, destination


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    arguments.words = list(sys.argv[1:] if argv is None else argv)
    if arguments.command is None:
        parser.print_help()
        return WRONG_USAGE
    try:
        with blaming_usage():
            _require_no_loss(arguments)
            arguments.writers = _writers(arguments)
            arguments.places = [_absolute(path) for path in arguments.output]
        results = []
        with terminal.Screen(on_error=arguments.command == "run") as screen:
            for result in _command(arguments.command)(arguments, screen.progress):
                results.append(result)
                wanted = arguments.processes == 1 or len(results) == 1 or not result.ok
                if wanted and arguments.shown is None:
                    screen.show(str(result))
            for result in arguments.shown or ():
                screen.show(str(result))
            if arguments.processes > 1:
                _show_summary(results, screen)
        with blaming_usage():
            for write in arguments.writers:
                write(results)
            if screen.error:
                raise OSError(f"cannot show the report: {screen.error.strerror}")
    except Failure as failure:
        terminal.complain(str(failure), failure.traceback)
        return _as_the_program_did(arguments.status) or failure.exit_code
    except KeyboardInterrupt:
        terminal.complain("interrupted")
        return INTERRUPTED
    if arguments.status is not None:
        return _as_the_program_did(arguments.status)
    if arguments.command == "report":
        return 0
    if any(getattr(result, "interrupted", False) for result in results):
        return INTERRUPTED
    return 0 if all(result.ok for result in results) else FAILED


def _command(name: str) -> Callable[[Namespace, Callable[[str], None]], Iterable[Result]]:
    """This and the next few import late, so that `truelap run` starts its script at once."""
    if name == "run":
        from truelap.cli.launch import run_program

        return run_program
    from truelap.cli.commands import COMMANDS

    return COMMANDS[name]


def _show_summary(results: list[Result], screen: terminal.Screen) -> None:
    from truelap.report import summary, text

    if across := summary.across_processes(results, "the first is shown above"):
        screen.show("\n".join(text.table(across)))


def _save(results: list[Result], path: Path, format: str | None = None) -> None:
    from truelap.report.export import save

    save(results, path, format=format)


def _plot(results: list[Result], path: Path) -> None:
    from truelap.report.plots import plot

    plot(results[0], path)


def _as_the_program_did(status: int | None) -> int:
    return foreground.die_of(-status) if status and status < 0 else status or 0


def _writers(arguments: Namespace) -> list[Callable[[list[Result]], None]]:
    """Paths are checked and made absolute now: the code being timed may change the folder."""
    writers: list[Callable[[list[Result]], None]] = []
    for path in arguments.output:
        destination(path)
        writers.append(partial(_save, path=_absolute(path)))
    for tracker in ("github", "bencher"):
        if path := getattr(arguments, tracker):
            destination(path, [".json"])
            writers.append(partial(_save, path=_absolute(path), format=tracker))
    if arguments.plot:
        destination(arguments.plot, PICTURES)
        picture = _absolute(arguments.plot)
        writers.append(partial(_plot, path=picture))
    return writers


def _require_no_loss(arguments: Namespace) -> None:
    """A diff or an export must not replace results. A merge may replace one of its own parts."""

    def real(paths: Iterable[str | None]) -> list[Path]:
        return [_absolute(path).resolve() for path in paths if path]

    outputs, exports = real(arguments.output), real([arguments.github, arguments.bencher])
    compared = real(files.paths_in([*arguments.sides, *arguments.old, *arguments.new]))
    lost = {*outputs} & {*compared} or {*exports} & {*outputs, *real(arguments.files)}
    if lost or len(set(exports)) < len(exports):
        name = min(lost or exports).name
        raise ValueError(f"{name} is named twice, and writing it would lose what it holds")


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()
