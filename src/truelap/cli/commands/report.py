from argparse import ArgumentParser, Namespace

from truelap.cli import files, flags
from truelap.cli.command import Command, Outcome
from truelap.cli.failures import blaming_usage
from truelap.cli.terminal import Screen
from truelap.features.distributed.job.analysis import with_jobs
from truelap.features.training.result import Run
from truelap.results.base import Result
from truelap.results.export import worth_showing


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help="saved results: a file, folder or pattern")
    flags.add_count(parser, "--rank", "show only this rank of a distributed job")
    add("--plot", metavar="FILE", help="draw the first result (a sweep or verify) as .png or .svg")
    flags.exports(parser, *flags.EXPORTS)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        saved = files.merged(arguments.files)
        results = with_jobs(saved) if arguments.rank is None else _of_rank(saved, arguments.rank)
    for result in worth_showing(results):
        screen.show(result)
    if not results:
        screen.show("There are no results in these files.")
    return Outcome(results, 0)


def _of_rank(results: list[Result], number: int) -> list[Result]:
    runs = (r for r in results if isinstance(r, Run) and r.rank and r.rank.number == number)
    if not (found := list[Result](runs)):
        raise ValueError(f"these files hold no rank {number}")
    return found


_PURPOSE = "show, merge or convert saved results"
COMMAND = Command(_PURPOSE, "a.json b.json -o both.html", _add_flags, _handle)
