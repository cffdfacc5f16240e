"""`truelap run`. The script starts before most of truelap has loaded."""

import shlex
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path

from truelap.cli import terminal
from truelap.cli.failures import blaming_usage
from truelap.experiments import run
from truelap.results.base import Result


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
    from truelap.analysis.job import with_jobs
    from truelap.results.ranks import Job

    with blaming_usage():
        results = with_jobs(outcome.runs)
        if not isinstance(job := results[0], Job):
            return results
        ranks = {run.rank.number: run for run in outcome.runs if run.rank}
        others = [run for run in outcome.runs if not run.rank]
        if not job.missing:
            first = job.failed[0] if job.failed else job.straggler or 0
            arguments.shown = [*others, ranks[first], job]
            return results
        _save_each(ranks, arguments.places or [Path("truelap.json").absolute()])
    arguments.shown, arguments.writers = [ranks[0]] if 0 in ranks else [], []
    return list(outcome.runs)


def _save_each(ranks: Mapping[int, Result], paths: Sequence[Path]) -> None:
    """The job's other ranks have commands of their own, which were given the same paths."""
    for path in paths:
        for number, result in ranks.items():
            result.save(path.with_suffix(f".rank{number}{path.suffix}"))
        if 0 in ranks and path.suffix.lower() == ".json":
            pattern = shlex.quote(path.with_suffix(f".rank*{path.suffix}").name)
            terminal.complain(
                f"each rank has its own file; merge them with: truelap report {pattern}"
            )
