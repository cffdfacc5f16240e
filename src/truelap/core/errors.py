"""The error for an instrument that cannot be used, and how errors are shown to users."""

import os
import traceback
from contextlib import contextmanager

PACKAGE = os.path.dirname(os.path.dirname(__file__))  # the folder of truelap's own source files


class Unavailable(Exception):
    """An instrument, such as CUPTI, cannot be used here. The message is a clause that says why."""

    def __init__(self, reason: str, remedy: str = "Run `truelap doctor`.") -> None:
        super().__init__(reason)
        self.remedy = remedy


def users_traceback(error: BaseException) -> str | None:
    """An error's traceback without truelap's own frames; None if it has no other frames."""
    report = traceback.TracebackException.from_exception(error)
    ours = (PACKAGE, contextmanager.__code__.co_filename)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()) if report.stack else None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
