"""What a file in cli/commands/ defines, and what its handler returns."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from truelap.cli.destinations import Destination
from truelap.cli.failures import FAILED, INTERRUPTED
from truelap.cli.terminal import Screen
from truelap.results.base import Result


class Outcome(NamedTuple):
    results: list[Result]
    status: int
    """The exit code; negative if the user's program died of a signal."""
    files: Sequence[tuple[Destination, Sequence[Result]]] | None = None
    """What to write where, if that is not all results to each file that the user asked for."""


class Command(NamedTuple):
    """Each file in cli/commands/ has one, named `COMMAND`. The file's name is the command's."""

    purpose: str
    example: str
    add_flags: Callable[[ArgumentParser], None]
    handle: Callable[[Namespace, Screen], Outcome]
    reports_on_stderr: bool = False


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
