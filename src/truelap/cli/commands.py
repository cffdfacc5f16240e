"""What each command does. Each yields its results as they come."""

from argparse import Namespace
from collections.abc import Callable, Iterable

from truelap.analysis import gate
from truelap.analysis.job import with_jobs
from truelap.cli import files, launch, loader, repeat, timing
from truelap.cli.failures import FAILED, Failure, blaming_code, blaming_usage
from truelap.experiments import all_reduce, cold, demo, doctor, scale, torchrun, verify
from truelap.experiments.options import require_amount, require_count
from truelap.measure.cold.record import Request
from truelap.measure.passes import Progress
from truelap.report.summary import worth_showing
from truelap.results.base import Result
from truelap.results.run import Run
from truelap.results.store import load


def _time(arguments: Namespace, progress: Progress) -> Iterable[Result]:
    with blaming_usage():
        run = timing.prepare(arguments)
        require_count("--processes", arguments.processes)
        require_amount("--timeout", arguments.timeout, "seconds", positive=True)
        if arguments.plot and not arguments.axes:
            raise ValueError("--plot needs -P")
    if arguments.processes > 1:
        return repeat.in_processes(arguments, progress)
    with blaming_code():
        return [run(progress)]


def _verify(arguments: Namespace, progress: Progress) -> list[Result]:
    with blaming_usage():
        path, factory = files.split_target(arguments.target)
    with blaming_code():
        progress(f"loading {path.name}")
        script = files.import_script(path)
        settings = verify.Settings(
            arguments.reference and files.function_in(script, arguments.reference),
            arguments.devices and arguments.devices.replace(",", " ").split(),
            arguments.device_arg,
            arguments.tolerance,
            arguments.name or f"{path.name}:{factory}",
            arguments.budget,
        )
        made = files.function_in(script, factory)()
        if not (
            isinstance(made, (tuple, list))
            and len(made) == 2
            and isinstance(made[1], (tuple, list))
        ):
            raise ValueError(f"{factory}() must return (fn, args), with args a tuple such as (x,)")
        return [verify.run(made[0], tuple(made[1]), settings, progress)]


def _diff(arguments: Namespace, progress: Progress) -> list[Result]:
    with blaming_usage():
        sides = [[place] for place in arguments.sides] + [
            s for s in (arguments.old, arguments.new) if s
        ]
        if len(sides) != 2 or len(arguments.sides) == 1:
            raise ValueError("give OLD and NEW; for several files a side, use --old and --new")
        old, new = map(files.results_in, sides)
        return [gate.diff(old, new, arguments.fail_above, arguments.clock)]


def _cold(arguments: Namespace, progress: Progress) -> list[Result]:
    with blaming_usage():
        if len(arguments.statements) > 1:
            raise ValueError("give one statement, in quotes; join several lines with ';'")
        code = arguments.statements[0], "\n".join(arguments.setup), arguments.before_each
        request = Request(*code, arguments.calls, arguments.timeout)
        try:
            return [cold.run(request, (arguments.name or [None])[-1], arguments.caches, progress)]
        except (RuntimeError, TimeoutError) as error:
            problem, _, evidence = str(error).partition("\n")
            raise Failure(problem, FAILED, evidence) from None


def _report(arguments: Namespace, progress: Progress) -> list[Result]:
    with blaming_usage():
        results = [result for path in files.paths_in(arguments.files) for result in load(path)]
        if arguments.rank is None:
            results = with_jobs(results)
            arguments.shown = worth_showing(results)
            return results
        runs = [r for r in results if isinstance(r, Run) and r.rank]
        if not (own := [run for run in runs if run.rank and run.rank.number == arguments.rank]):
            raise ValueError(f"these files hold no rank {arguments.rank}")
        return list(own)


def _scale(arguments: Namespace, progress: Progress) -> list[Result]:
    with blaming_usage():
        words, name = launch.program_in(arguments)
        require_amount("--timeout", arguments.timeout, "seconds", positive=True)
        threads = torchrun.threads_for(max(arguments.ranks) or 1)
        require_count("--threads", threads if arguments.threads is None else arguments.threads)
        if 0 in arguments.project:
            raise ValueError("--project takes counts of 1 or more")
        plan = scale.Plan(
            words,
            name,
            arguments.ranks,
            gpus=torchrun.require_room(arguments.ranks, arguments.share),
            threads=arguments.threads or threads,
            steps=arguments.steps,
            timeout=arguments.timeout,
            lap=arguments.lap,
            scaling=arguments.scaling,
            project=arguments.project,
        )
    return [scale.scale(plan)]  # the script's own output would garble a line of progress


def _doctor(arguments: Namespace, progress: Progress) -> list[Result]:
    if arguments.ranks is None:
        return [doctor.doctor(progress)]
    with blaming_usage():
        gpus = torchrun.require_room([arguments.ranks], arguments.share)
    try:
        return [all_reduce.add_to(doctor.doctor(progress), arguments.ranks, gpus, progress)]
    except RuntimeError as error:
        raise Failure(f"all-reduce could not be timed: {error}", FAILED) from None


COMMANDS: dict[str, Callable[[Namespace, Progress], Iterable[Result]]] = {
    "time": _time,
    "cold": _cold,
    "verify": _verify,
    "diff": _diff,
    "loader": loader.tune_loader,
    "demo": lambda _, progress: demo.demo(progress),
    "doctor": _doctor,
    "scale": _scale,
    "report": _report,
}
