"""`truelap run`. It imports little until the script has started, so as not to delay it."""

import shlex
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from truelap.cli import flags
from truelap.cli.command import Command, Outcome
from truelap.cli.destinations import Destination
from truelap.cli.failures import blaming_usage, reporting
from truelap.cli.terminal import Screen
from truelap.features.training import script
from truelap.features.training.result import Run
from truelap.results.base import Result


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_count(parser, "--steps", "end the script after N steps")
    flags.exports(parser, *flags.EXPORTS)
    flags.add_program(parser)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        words, name = flags.program_in(arguments)
    runs, status = script.run(words, name, bool(arguments.name), arguments.steps, _preload_reports)
    from truelap.features.distributed.job.analysis import with_jobs
    from truelap.features.distributed.job.result import Job

    with reporting(status):
        results = with_jobs(runs)
    jobs = [result for result in results if isinstance(result, Job)]
    ranks = {(run.rank.job, run.rank.size, run.rank.number): run for run in runs if run.rank}
    if jobs and jobs[0].missing:
        wanted = arguments.destinations or [Destination(Path("truelap.json").absolute())]
        return Outcome(results, status, _show_partial_job(ranks, wanted, screen))
    for each in (run for run in runs if not (jobs and run.rank)):
        screen.show(each)
    for job in jobs:
        rank_to_show = job.failed[0] if job.failed else job.straggler or 0
        for result in filter(None, (ranks.get((job.token, job.ranks, rank_to_show)), job)):
            screen.show(result)
    return Outcome(results, status)


def _preload_reports() -> None:
    """Import what the report needs while the script runs, so that it appears without delay."""
    for module in ("results.export", "features.training.view", "features.distributed.job.analysis"):
        import_module(f"truelap.{module}")


def _show_partial_job(
    ranks: Mapping[tuple[str, int, int], Run], wanted: list[Destination], screen: Screen
) -> list[tuple[Destination, Sequence[Result]]]:
    """Show rank 0, and give each rank its own files: the job's other commands have these paths."""
    by_number = defaultdict[int, list[Run]](list)
    for (*_, number), run in ranks.items():
        by_number[number].append(run)
    for first in by_number.get(0, ()):
        screen.show(first)
    saved = [each for each in wanted if not each.format and each.path.suffix.lower() == ".json"]
    if saved and 0 in by_number:
        pattern = shlex.quote(saved[0].of_rank("*").path.name)
        screen.show(f"That was only rank 0. To see the whole job: truelap report {pattern}")
    return [(each.of_rank(n), by_number[n]) for each in wanted for n in by_number]


def _any_whole_step(results: Sequence[Result]) -> bool:
    """A run counts the step or lap in which its script died, so that one must not be the only."""
    return any(
        max([run.steps, *run.lap_counts.values()]) > bool(run.ended and not run.hit_step_limit)
        for run in results
        if isinstance(run, Run)
    )


_PURPOSE = "split an unchanged training script's step into phases"
_EXAMPLE = "--steps 100 train.py --lr 0.1"
COMMAND = Command(
    _PURPOSE, _EXAMPLE, _add_flags, _handle, reports_on_stderr=True, has_measured=_any_whole_step
)
