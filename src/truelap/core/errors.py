"""The error for an instrument that cannot be used, and errors as users see them."""

import os
import traceback
from contextlib import contextmanager

PACKAGE = os.path.dirname(os.path.dirname(__file__))
"""The folder of truelap's own source files."""


class Unavailable(Exception):
    """An instrument cannot be used here. Its text says why, as a clause."""

    def __init__(self, reason: str, remedy: str = "Run `truelap doctor`.") -> None:
        super().__init__(reason)
        self.remedy = remedy


def users_traceback(error: BaseException) -> str | None:
    """Without truelap's own frames; None if it has no others."""
    report = traceback.TracebackException.from_exception(error)
    ours = (PACKAGE, contextmanager.__code__.co_filename)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()) if report.stack else None


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
