"""What each command does. Each yields its results as they come."""

import traceback
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import truelap
from truelap.backends import devices
from truelap.cli.statement import Program
from truelap.experiments import bench, demo, doctor
from truelap.experiments.options import Options
from truelap.measure.passes import Progress
from truelap.results.base import Result
from truelap.results.checkup import Checkup
from truelap.results.store import load

FAILED, WRONG_USAGE, INTERRUPTED = 1, 2, 130


class Failure(Exception):
    def __init__(self, message: str, exit_code: int, traceback: str = "") -> None:
        super().__init__(message)
        self.exit_code, self.traceback = exit_code, traceback


@contextmanager
def blaming_usage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise Failure(message, WRONG_USAGE) from None
    except ValueError as error:
        raise Failure(str(error), WRONG_USAGE) from None


@contextmanager
def _blaming_code() -> Iterator[None]:
    """Show an exception from the user's code without truelap's own frames."""
    try:
        yield
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        ours = (str(Path(truelap.__file__).parent), contextmanager.__code__.co_filename)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        if not report.stack:  # truelap's own refusal, or a fault that it met on the GPU
            refused = isinstance(error, (TypeError, ValueError))
            raise Failure(str(error), WRONG_USAGE if refused else FAILED) from None
        raise Failure("the code failed", FAILED, "".join(report.format())) from None


def _time(arguments: Namespace, progress: Progress) -> Iterator[Result]:
    with blaming_usage():
        if len(arguments.statements) > 1:
            raise ValueError("give one statement, in quotes; join several lines with ';'")
        (statement,) = arguments.statements
        program = Program("\n".join(arguments.setup), statement, arguments.before_each)
        options = Options(
            " ".join(statement.split()) if arguments.name is None else arguments.name,
            arguments.device,
            arguments.cache,
            arguments.warmup,
            arguments.budget,
        )
    progress("setup")
    with _blaming_code():
        program.run_setup()
    # Only now, because the setup may choose which GPUs are visible.
    with blaming_usage():
        devices.resolve(options.device)
    with _blaming_code():
        timing = bench.run(
            program.statement, (), program.before_each, options, progress, program.inputs
        )
    yield timing


def _report(arguments: Namespace, progress: Progress) -> list[Result]:
    with blaming_usage():
        return [result for path in arguments.files for result in load(path)]


def healthy(results: Iterable[Result]) -> bool:
    return all(result.ok for result in results if isinstance(result, Checkup))


COMMANDS: dict[str, Callable[[Namespace, Progress], Iterable[Result]]] = {
    "time": _time,
    "demo": lambda _, progress: demo.demo(progress),
    "doctor": lambda _, progress: [doctor.doctor(progress)],
    "report": _report,
}
