"""Telling what truelap is doing: progress for users, and the log that `-v` shows."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from truelap.core.env_flags import is_switched_on

VERBOSE = "TRUELAP_VERBOSE"  # the environment variable that turns the log on, in children too
_LONG_WORK = 2.0  # seconds; twice the usual budget, so that only slow calls make any output
_BAR = 20  # characters of a progress bar


def is_logging() -> bool:
    return is_switched_on(VERBOSE)


def log(message: str, error: BaseException | None = None) -> None:
    """Write a line, and the traceback of `error`, to the logger "truelap" if the log is on."""
    if is_logging():
        _logger().debug(message, exc_info=error)


_show_stage = ContextVar[Callable[[str], None]]("truelap's progress", default=log)


def progress(name: str) -> None:
    """Say that a stage of the work begins. Never call this while a clock runs."""
    _show_stage.get()(name)


def progress_bar(name: str, done: float) -> None:
    """Say what share of a stage is `done`."""
    filled = round(_BAR * min(1.0, done))
    progress(f"[{'█' * filled:<{_BAR}}] {min(1.0, done):4.0%} {name}")


@contextmanager
def showing_progress(show: Callable[[str], None]) -> Iterator[None]:
    token = _show_stage.set(show)
    try:
        yield
    finally:
        _show_stage.reset(token)


@contextmanager
def telling_of_long_work(name: str, pause: float = 0.0) -> Iterator[None]:
    """Name each stage on standard error once the work has lasted, unless progress shows already.

    After each line, stages pass unnamed for `pause` seconds.
    """
    if _show_stage.get() is not log or is_logging():
        yield
        return
    began, quiet_until = time.monotonic(), _LONG_WORK

    def show(stage: str) -> None:
        nonlocal quiet_until
        if (seconds := time.monotonic() - began) >= quiet_until and sys.stderr:
            quiet_until = seconds + pause
            print(
                f"truelap: {seconds:.0f} s into {name}, the next stage is: {stage}",
                file=sys.stderr,
                flush=True,
            )

    with showing_progress(show):
        yield


def stage(name: str) -> AbstractContextManager[None]:
    """Begin a stage whose name goes in front of those of the stages inside it."""
    (outer := _show_stage.get())(name)
    return showing_progress(lambda inner: outer(f"{name}: {inner}"))


@cache
def _logger() -> Any:
    import logging  # only now, so that `truelap run` starts its script sooner

    logger = logging.getLogger("truelap")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # the program's own log stays as it would be without truelap
    if not logger.handlers:
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("truelap[%(process)d] %(asctime)s %(message)s"))
    return logger


@contextmanager
def tolerating(action: str, *errors: type[BaseException]) -> Iterator[None]:
    """Carry on after `errors` (by default any Exception) in the block, and log the traceback."""
    tolerated = errors or (Exception,)
    try:
        yield
    except tolerated as error:
        log(f"{action} failed", error)
