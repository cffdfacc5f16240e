"""`truelap run`. The script starts before most of truelap has loaded."""

import shlex
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from itertools import product
from pathlib import Path

import truelap
from truelap.cli.failures import blaming_usage
from truelap.experiments import run
from truelap.results.base import Result
from truelap.results.run import Run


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


def run_program(arguments: Namespace, progress: Callable[[str], None]) -> list[Result]:
    with blaming_usage():
        words, name = program_in(arguments)
    outcome = run.run(
        words,
        name,
        bool(arguments.name),
        arguments.steps,
        lambda: import_module("truelap.report.export"),
    )
    arguments.status = outcome.status
    with blaming_usage():
        return _as_jobs(outcome.runs, arguments)


def _as_jobs(runs: list[Run], arguments: Namespace) -> list[Result]:
    from truelap.analysis.job import with_jobs
    from truelap.results.ranks import Job

    results = with_jobs(runs)
    if not (jobs := [result for result in results if isinstance(result, Job)]):
        return results
    ranks = {(run.rank.job, run.rank.size, run.rank.number): run for run in runs if run.rank}
    if not jobs[0].missing:
        arguments.shown = [run for run in runs if not run.rank]
        for job in jobs:
            telling = job.failed[0] if job.failed else job.straggler or 0
            arguments.shown += filter(None, (ranks.get((job.token, job.ranks, telling)), job))
        return results
    # The job's other ranks have commands of their own, which were given the same paths.
    paths = arguments.places or [Path("truelap.json").absolute()]
    _save_each(ranks, paths)
    arguments.shown = [run for (*_, number), run in ranks.items() if number == 0]
    arguments.writers = []
    if arguments.shown and (saved := [path for path in paths if path.suffix.lower() == ".json"]):
        pattern = shlex.quote(saved[0].with_suffix(f".rank*{saved[0].suffix}").name)
        arguments.shown.append(f"That was rank 0 alone. For the job: truelap report {pattern}")
    return list(runs)


def _save_each(ranks: Mapping[tuple[str, int, int], Run], paths: Sequence[Path]) -> None:
    for path, number in product(paths, {key[2] for key in ranks}):
        own = [run for key, run in ranks.items() if key[2] == number]
        truelap.save(own, path.with_suffix(f".rank{number}{path.suffix}"))
