"""`truelap run`. It imports little until the script has started, so as not to delay it."""

import shlex
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from truelap.cli import flags
from truelap.cli.command import Command, Outcome
from truelap.cli.destinations import EXPORTS, Destination
from truelap.cli.failures import blaming_usage, reporting
from truelap.cli.terminal import Screen
from truelap.features.training import script
from truelap.features.training.result import Run
from truelap.results.base import Result


def _add_flags(parser: ArgumentParser) -> None:
    flags.a_count(parser, "--steps", "end the script after N steps")
    flags.exports(parser, *EXPORTS)
    flags.takes_a_program(parser)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        words, name = flags.program_in(arguments)
    runs, status = script.run(words, name, bool(arguments.name), arguments.steps, _load_reports)
    from truelap.features.distributed.job.analysis import with_jobs
    from truelap.features.distributed.job.result import Job

    with reporting(status):
        results = with_jobs(runs)
    jobs = [result for result in results if isinstance(result, Job)]
    ranks = {(own.rank.job, own.rank.size, own.rank.number): own for own in runs if own.rank}
    if jobs and jobs[0].missing:
        wanted = arguments.destinations or [Destination(Path("truelap.json").absolute())]
        return Outcome(results, status, _as_part_of_a_job(ranks, wanted, screen))
    for each in (own for own in runs if not (jobs and own.rank)):
        screen.show(each)
    for job in jobs:
        telling = job.failed[0] if job.failed else job.straggler or 0
        for result in filter(None, (ranks.get((job.token, job.ranks, telling)), job)):
            screen.show(result)
    return Outcome(results, status)


def _load_reports() -> None:
    """While the script runs, so that the report follows its end at once."""
    for module in ("results.export", "features.training.view", "features.distributed.job.analysis"):
        import_module(f"truelap.{module}")


def _as_part_of_a_job(
    ranks: Mapping[tuple[str, int, int], Run], wanted: list[Destination], screen: Screen
) -> list[tuple[Destination, Sequence[Result]]]:
    """The job's other ranks have commands of their own, which were given the same paths."""
    by_number = defaultdict[int, list[Run]](list)
    for (*_, number), own in ranks.items():
        by_number[number].append(own)
    for first in by_number.get(0, ()):
        screen.show(first)
    saved = [each for each in wanted if not each.format and each.path.suffix.lower() == ".json"]
    if saved and 0 in by_number:
        pattern = shlex.quote(saved[0].of_rank("*").path.name)
        screen.show(f"That was rank 0 alone. For the job: truelap report {pattern}")
    return [(each.of_rank(n), by_number[n]) for each in wanted for n in by_number]


COMMAND = Command(
    "split an unchanged script's step into phases",
    "--steps 100 train.py --lr 0.1",
    _add_flags,
    _handle,
    reports_on_stderr=True,
)
