"""What a file in cli/commands/ defines, and what its handler returns."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from truelap.cli.destinations import Destination
from truelap.cli.failures import FAILED, INTERRUPTED
from truelap.cli.terminal import Screen
from truelap.results.base import Result, view_of


class Outcome(NamedTuple):
    results: list[Result]
    status: int  # the exit code, or minus the number of the signal that killed the user's program
    # Which results to write to which file; None for all results to each file that was asked for.
    files: Sequence[tuple[Destination, Sequence[Result]]] | None = None


class Command(NamedTuple):
    """A subcommand. Each file in cli/commands/ defines one as `COMMAND`, and gives it its name."""

    purpose: str
    example: str
    add_flags: Callable[[ArgumentParser], None]
    handle: Callable[[Namespace, Screen], Outcome]
    reports_on_stderr: bool = False  # if it runs a program, whose output is its own
    # Whether any of these results holds a measurement. If none does, they replace no file.
    has_measured: Callable[[Sequence[Result]], bool] = lambda results: True
    # The command with which to parse the words again, if the first parse shows another form.
    other_form: Callable[[Namespace], "Command | None"] = lambda arguments: None


def any_time(results: Sequence[Result]) -> bool:
    benchmarks = (each for result in results for each in view_of(result).benchmarks(result))
    return any(each.clocks and not each.broken for each in benchmarks)


def outcome_of(results: list[Result]) -> Outcome:
    if any(getattr(result, "interrupted", False) for result in results):
        return Outcome(results, INTERRUPTED)
    return Outcome(results, 0 if all(result.ok for result in results) else FAILED)


def shown(screen: Screen, results: Iterable[Result]) -> Outcome:
    """Print each result as soon as it is ready, and choose the exit code from all of them."""
    done = []
    for result in results:
        screen.show(result)
        done.append(result)
    return outcome_of(done)
