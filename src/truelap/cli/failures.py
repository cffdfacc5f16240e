"""Whose fault an error is, and so which exit code it gets."""

from collections.abc import Iterator
from contextlib import contextmanager

from truelap.core.errors import users_traceback
from truelap.system.children import ChildError, ChildRaised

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
        message = error.strerror or str(error)
        raise Failure(
            f"{error.filename}: {message}" if error.filename else message, WRONG_USAGE
        ) from None
    except ValueError as error:
        raise Failure(str(error), WRONG_USAGE) from None


@contextmanager
def blaming_code() -> Iterator[None]:
    """Show an exception from the user's code without truelap's own frames."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if not (report := users_traceback(error)):  # truelap's refusal, or a fault on the GPU
            refused = isinstance(error, (TypeError, ValueError))
            raise Failure(str(error), WRONG_USAGE if refused else FAILED) from None
        raise Failure("the code failed", FAILED, report) from None


@contextmanager
def reporting(status: int) -> Iterator[None]:
    """A report that cannot be made does not hide that the code had failed."""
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
