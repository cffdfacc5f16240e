"""`truelap run`. It imports little until the script has started, so as not to delay it."""

import shlex
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from truelap.catalog import load
from truelap.cli import destinations, flags
from truelap.cli.command import Command, Outcome
from truelap.cli.destinations import Destination
from truelap.cli.failures import blaming_usage, reporting
from truelap.cli.terminal import Screen
from truelap.features.distributed.job.result import Job
from truelap.features.training import script
from truelap.features.training.result import Run
from truelap.results.base import Result


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_count(parser, "--steps", "end the script after N steps")
    purpose = "run it with the remedies that `truelap optimize -o PLAN` found"
    parser.add_argument("--apply", metavar="PLAN", help=purpose)
    flags.exports(parser, *flags.EXPORTS)
    flags.add_program(parser)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        words, name = flags.program_in(arguments)
        remedies, settings = _plan(arguments.apply, screen)
    wanted: list[Destination] = arguments.destinations
    refresh = partial(_refresh, wanted, remedies) if wanted else None
    named = bool(arguments.name)
    limit = arguments.steps
    runs, status = script.run(words, name, named, limit, _preload_reports, refresh, settings)
    runs = [replace(each, remedies=remedies) for each in runs]
    with reporting(status):
        results, jobs = _merged(runs)
    if jobs and jobs[0].missing:
        wanted = wanted or [Destination(Path("truelap.json").absolute())]
        _show_partial_job(runs, wanted, screen)
        return Outcome(results, status, _files_by_rank(runs, wanted))
    ranks = {(run.rank.job, run.rank.size, run.rank.number): run for run in runs if run.rank}
    for each in (run for run in runs if not (jobs and run.rank)):
        screen.show(each)
    for job in jobs:
        rank_to_show = job.failed[0] if job.failed else job.straggler or 0
        for result in filter(None, (ranks.get((job.token, job.ranks, rank_to_show)), job)):
            screen.show(result)
    return Outcome(results, status)


def _plan(path: str | None, screen: Screen) -> tuple[tuple[str, ...], dict[str, str]]:
    """The remedies in a plan, and the environment that has a script's processes apply them."""
    if path is None:
        return (), {}
    from truelap.features.optimization import applied_run, plans

    plan = plans.plan_among(load(path), path)
    using = f"Applying {', '.join(plan.remedies)}" if plan.remedies else "Applying no remedy"
    screen.show(f"{using}, as checked for {plan.name} on {plan.hardware}.")
    return plan.remedies, applied_run.variables(plan.remedies, plan.models) if plan.remedies else {}


def _merged(runs: Sequence[Run]) -> tuple[list[Result], list[Job]]:
    from truelap.features.distributed.job.analysis import with_jobs

    results = with_jobs(runs)
    return results, [result for result in results if isinstance(result, Job)]


def _refresh(wanted: list[Destination], remedies: tuple[str, ...], runs: Sequence[Run]) -> None:
    """Write the files with the results so far, so that they outlive a kill of truelap itself."""
    runs = [replace(each, remedies=remedies) for each in runs]
    results, jobs = _merged(runs)
    by_rank = jobs and jobs[0].missing
    files = _files_by_rank(runs, wanted) if by_rank else [(each, results) for each in wanted]
    destinations.write([pair for pair in files if _any_whole_step(pair[1])], _any_whole_step)


def _preload_reports() -> None:
    """Import what the report needs while the script runs, so that it appears without delay."""
    for module in ("results.export", "features.training.view", "features.distributed.job.analysis"):
        import_module(f"truelap.{module}")


def _show_partial_job(runs: Sequence[Run], wanted: list[Destination], screen: Screen) -> None:
    firsts = [run for run in runs if run.rank and run.rank.number == 0]
    for first in firsts:
        screen.show(first)
    saved = [each for each in wanted if not each.format and each.path.suffix.lower() == ".json"]
    if saved and firsts:
        pattern = shlex.quote(saved[0].of_rank("*").path.name)
        screen.show(f"That was only rank 0. To see the whole job: truelap report {pattern}")


def _files_by_rank(
    runs: Sequence[Run], wanted: list[Destination]
) -> list[tuple[Destination, Sequence[Result]]]:
    """Each rank gets its own files, as the job's commands on other nodes have the same paths."""
    by_number = defaultdict[int, list[Run]](list)
    for run in runs:
        if run.rank:
            by_number[run.rank.number].append(run)
    return [(each.of_rank(n), by_number[n]) for each in wanted for n in by_number]


def _any_whole_step(results: Sequence[Result]) -> bool:
    return any(_has_whole_step(run) for run in results if isinstance(run, Run))


def _has_whole_step(run: Run) -> bool:
    """A run counts the step or lap in which its script died, so that one must not be the only.

    A script that is still running may have raised already, and be on its way out.
    """
    last_may_be_cut_short = run.running or bool(run.ended and not run.hit_step_limit)
    return max([run.steps, *run.lap_counts.values()]) > last_may_be_cut_short


_PURPOSE = "split an unchanged training script's step into phases"
_EXAMPLE = "--steps 100 train.py --lr 0.1"
COMMAND = Command(
    _PURPOSE, _EXAMPLE, _add_flags, _handle, reports_on_stderr=True, has_measured=_any_whole_step
)
