"""Turning errors into messages and exit codes, by whether the usage or the code is at fault."""

from collections.abc import Iterator
from contextlib import contextmanager

from truelap.core.errors import users_traceback
from truelap.system.children import ChildError, ChildRaised

FAILED = 1  # exit code: the user's code, or a check, failed
WRONG_USAGE = 2  # exit code, as argparse uses
INTERRUPTED = 130  # exit code: 128 + SIGINT, as shells use


class Failure(Exception):
    def __init__(self, message: str, exit_code: int, traceback: str = "") -> None:
        super().__init__(message)
        self.exit_code, self.traceback = exit_code, traceback


@contextmanager
def blaming_usage() -> Iterator[None]:
    """Report an OSError or a ValueError as wrong usage."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise Failure(f"{where}{error.strerror or error}", WRONG_USAGE) from None
    except ValueError as error:
        raise Failure(str(error), WRONG_USAGE) from None


@contextmanager
def blaming_code() -> Iterator[None]:
    """Show an exception from the user's code without truelap's own frames."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if not (report := users_traceback(error)):  # truelap raised it, or the GPU faulted
            if isinstance(error, MemoryError):  # which has no message
                raise
            refused = isinstance(error, (TypeError, ValueError))
            raise Failure(str(error), WRONG_USAGE if refused else FAILED) from None
        raise Failure("the code failed", FAILED, report) from None


@contextmanager
def reporting(status: int) -> Iterator[None]:
    """As `blaming_usage`, but keeps the exit code `status` if the command had already failed."""
    try:
        with blaming_usage():
            yield
    except Failure as failure:
        raise Failure(str(failure), status or failure.exit_code) from None


@contextmanager
def blaming_child(name: str = "") -> Iterator[None]:
    """As `blaming_code`, for code that ran in a child process, which a message calls `name`."""
    try:
        yield
    except ChildError as error:
        if error.evidence:
            raise Failure(f"{name or 'the code'} failed", FAILED, error.evidence) from None
        if refusal := isinstance(error, ChildRaised) and error.refusal:
            raise Failure(refusal, WRONG_USAGE) from None
        raise Failure(f"{name} {error.problem}".strip(), FAILED) from None
