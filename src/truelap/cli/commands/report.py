"""`truelap report`."""

from argparse import ArgumentParser, Namespace

from truelap.cli import files, flags
from truelap.cli.command import Command, Outcome
from truelap.cli.destinations import EXPORTS
from truelap.cli.failures import blaming_usage
from truelap.cli.terminal import Screen
from truelap.features.distributed.job.analysis import with_jobs
from truelap.features.training.result import Run
from truelap.results.base import Result
from truelap.results.export import worth_showing


def _add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a file, folder or pattern")
    flags.a_count(parser, "--rank", "show this rank of a job alone")
    parser.add_argument("--plot", metavar="FILE", help="draw the first as .png or .svg")
    flags.exports(parser, *EXPORTS)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        results = files.merged(arguments.files)
        results = (
            with_jobs(results) if arguments.rank is None else _of_rank(results, arguments.rank)
        )
    for result in worth_showing(results):
        screen.show(result)
    if not results:
        screen.show("There are no results in these files.")
    return Outcome(results, 0)


def _of_rank(results: list[Result], number: int) -> list[Result]:
    own = (r for r in results if isinstance(r, Run) and r.rank and r.rank.number == number)
    if not (found := list[Result](own)):
        raise ValueError(f"these files hold no rank {number}")
    return found


COMMAND = Command(
    "show, merge or convert saved results", "a.json b.json -o both.html", _add_flags, _handle
)
