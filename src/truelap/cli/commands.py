"""What each command does. Each yields its results as they come."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from truelap.backends import devices
from truelap.experiments import bench, cold, demo, doctor, methods
from truelap.experiments.options import Options
from truelap.measure.cold.record import Request
from truelap.measure.passes import Progress
from truelap.measure.statement import Program, one_line, users_traceback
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
        if not (report := users_traceback(error)):  # truelap's refusal, or a fault on the GPU
            refused = isinstance(error, (TypeError, ValueError))
            raise Failure(str(error), WRONG_USAGE if refused else FAILED) from None
        raise Failure("the code failed", FAILED, report) from None


def _time(arguments: Namespace, progress: Progress) -> Iterator[Result]:
    with blaming_usage():
        statement = _only_statement(arguments)
        program = Program("\n".join(arguments.setup), statement, arguments.before_each)
        options = Options(
            one_line(statement) if arguments.name is None else arguments.name,
            arguments.device,
            arguments.cache,
            arguments.warmup,
            arguments.budget,
            arguments.sustain,
            arguments.threads,
            arguments.explain and not arguments.methods,
            arguments.flops,
            arguments.nbytes,
        )
        if arguments.methods:
            _require_plain_loop(arguments)
    progress("setup")
    with _blaming_code():
        program.run_setup()
    # Only now, because the setup may choose which GPUs are visible.
    with blaming_usage():
        devices.resolve(options.device)
    with _blaming_code():
        fn, inputs = program.statement, program.inputs
        result: Result
        if arguments.methods:
            result = methods.run(fn, (), options, progress, inputs)
        else:
            result = bench.run(fn, (), program.before_each, options, progress, inputs)
    yield result


def _only_statement(arguments: Namespace) -> str:
    if len(arguments.statements) > 1:
        raise ValueError("give one statement, in quotes; join several lines with ';'")
    return str(arguments.statements[0])


def _require_plain_loop(arguments: Namespace) -> None:
    given = {
        "--before-each": arguments.before_each is not None,
        "--cache cold": arguments.cache == "cold",
        "--sustain": arguments.sustain is not None,
        "--threads": arguments.threads > 1,
        "--flops": arguments.flops is not None,
        "--nbytes": arguments.nbytes is not None,
    }
    if clash := next(filter(given.get, given), None):
        raise ValueError(f"--methods times plain loops, so it cannot be combined with {clash}")


def _cold(arguments: Namespace, progress: Progress) -> list[Result]:
    with blaming_usage():
        code = _only_statement(arguments), "\n".join(arguments.setup), arguments.before_each
        request = Request(*code, arguments.calls, arguments.timeout)
        try:
            return [cold.run(request, arguments.name, arguments.caches, progress)]
        except (RuntimeError, TimeoutError) as error:
            problem, _, evidence = str(error).partition("\n")
            raise Failure(problem, FAILED, evidence) from None


def _report(arguments: Namespace, progress: Progress) -> list[Result]:
    with blaming_usage():
        return [result for path in arguments.files for result in load(path)]


def healthy(results: Iterable[Result]) -> bool:
    return all(result.ok for result in results if isinstance(result, Checkup))


COMMANDS: dict[str, Callable[[Namespace, Progress], Iterable[Result]]] = {
    "time": _time,
    "cold": _cold,
    "demo": lambda _, progress: demo.demo(progress),
    "doctor": lambda _, progress: [doctor.doctor(progress)],
    "report": _report,
}
