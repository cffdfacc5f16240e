"""`truelap run`. The script starts before most of truelap has loaded."""

import shlex
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path

from truelap.cli.destinations import Output, write
from truelap.cli.failures import blaming_usage, reporting
from truelap.cli.terminal import Screen
from truelap.features.training import script
from truelap.features.training.result import Run


def program_in(arguments: Namespace) -> tuple[list[str], str]:
    """Python's arguments, and a name for the result."""
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if arguments.steps is not None and arguments.steps < 1:
        raise ValueError(f"--steps must be 1 or more, not {arguments.steps}")
    if arguments.module is not None:
        if not (words := [*arguments.module, *arguments.program]):
            raise ValueError("-m needs the name of a module")
        return ["-m", *words], arguments.name or words[0]
    if not words:
        raise ValueError("give a script, as in `truelap run train.py`, or -m and a module")
    script = Path(words[0]).expanduser()
    if not script.exists():
        hint = "; leave out the word python" if script.name.startswith("python") else ""
        raise FileNotFoundError(f"there is no file {shlex.quote(words[0])}{hint}")
    first = str(script) if words[0].startswith("~") else words[0]
    first = f"./{first}" if first.startswith("-") else first
    return [first, *words[1:]], arguments.name or script.resolve().name


def run_program(arguments: Namespace, wanted: list[Output]) -> int:
    """Returns the program's own exit status, unless that is 0 and the report fails."""
    with blaming_usage():
        words, name = program_in(arguments)
    load_reports = partial(import_module, "truelap.results.export")
    runs, status = script.run(words, name, bool(arguments.name), arguments.steps, load_reports)
    with reporting(status):
        _report(runs, wanted, Screen(sys.stderr))
    return status


def _report(runs: list[Run], wanted: list[Output], screen: Screen) -> None:
    from truelap.features.distributed.job.analysis import with_jobs
    from truelap.features.distributed.job.result import Job

    results = with_jobs(runs)
    jobs = [result for result in results if isinstance(result, Job)]
    ranks = {(own.rank.job, own.rank.size, own.rank.number): own for own in runs if own.rank}
    if jobs and jobs[0].missing:
        _report_as_a_part(ranks, wanted or [Output(Path("truelap.json").absolute())], screen)
    else:
        for each in (own for own in runs if not (jobs and own.rank)):
            screen.show(each)
        for job in jobs:
            telling = job.failed[0] if job.failed else job.straggler or 0
            for result in filter(None, (ranks.get((job.token, job.ranks, telling)), job)):
                screen.show(result)
        write((output, results) for output in wanted)
    screen.require_shown()


def _report_as_a_part(
    ranks: Mapping[tuple[str, int, int], Run], wanted: list[Output], screen: Screen
) -> None:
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
    write((output.of_rank(number), by_number[number]) for output in wanted for number in by_number)
