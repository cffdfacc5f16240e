"""What a command leaves for saving, once it has shown its results."""

from collections.abc import Iterable
from typing import NamedTuple

from truelap.cli.failures import FAILED, INTERRUPTED
from truelap.cli.terminal import Screen
from truelap.results.base import Result


class Outcome(NamedTuple):
    results: list[Result]
    status: int
    """The exit code; negative if the user's program died of a signal."""


def judged(results: list[Result]) -> Outcome:
    if any(getattr(result, "interrupted", False) for result in results):
        return Outcome(results, INTERRUPTED)
    return Outcome(results, 0 if all(result.ok for result in results) else FAILED)


def shown(screen: Screen, results: Iterable[Result]) -> Outcome:
    """Each as it comes."""
    done = []
    for result in results:
        screen.show(result)
        done.append(result)
    return judged(done)
