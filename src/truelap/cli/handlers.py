"""What each command does. Each shows its results, and returns them for saving."""

from argparse import Namespace
from collections.abc import Callable

from truelap.cli import files, launch, loader, repeat, timing
from truelap.cli.failures import FAILED, Failure, blaming_code, blaming_usage
from truelap.cli.outcome import Outcome, shown
from truelap.cli.terminal import Screen
from truelap.features.cold import api as cold
from truelap.features.cold.messages import Request
from truelap.features.correctness import api as verify
from truelap.features.distributed import torchrun
from truelap.features.distributed.job.analysis import with_jobs
from truelap.features.distributed.scaling import api as scale
from truelap.features.doctor import all_reduce
from truelap.features.doctor import api as doctor
from truelap.features.regression import analysis
from truelap.features.timing import demo_workloads
from truelap.features.timing.options import require_amount, require_count
from truelap.features.training.result import Run
from truelap.results.base import Result
from truelap.results.summary import worth_showing


def _time(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        run = timing.prepare(arguments)
        require_count("--processes", arguments.processes)
        require_amount("--timeout", arguments.timeout, "seconds", positive=True)
        if arguments.plot and not arguments.axes:
            raise ValueError("--plot needs -P")
        if arguments.perfetto and arguments.axes:
            raise ValueError("--perfetto cannot be combined with -P: a sweep keeps no timelines")
    if arguments.processes > 1:
        return repeat.in_processes(arguments, screen)
    with blaming_code():
        result = run(screen.progress)
    return shown(screen, [result])


def _verify(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        path, factory = files.split_target(arguments.target)
    with blaming_code():
        screen.progress(f"loading {path.name}")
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
        result = verify.run(made[0], tuple(made[1]), settings, screen.progress)
    return shown(screen, [result])


def _diff(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        sides = [[place] for place in arguments.sides] + [
            s for s in (arguments.old, arguments.new) if s
        ]
        if len(sides) != 2 or len(arguments.sides) == 1:
            raise ValueError("give OLD and NEW; for several files a side, use --old and --new")
        old, new = map(files.results_in, sides)
        return shown(screen, [analysis.diff(old, new, arguments.fail_above, arguments.clock)])


def _cold(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        if len(arguments.statements) > 1:
            raise ValueError("give one statement, in quotes; join several lines with ';'")
        code = arguments.statements[0], "\n".join(arguments.setup), arguments.before_each
        request = Request(*code, arguments.calls, arguments.timeout)
        name = (arguments.name or [None])[-1]
        try:
            return shown(screen, [cold.run(request, name, arguments.caches, screen.progress)])
        except (RuntimeError, TimeoutError) as error:
            problem, _, evidence = str(error).partition("\n")
            raise Failure(problem, FAILED, evidence) from None


def _report(arguments: Namespace, screen: Screen) -> Outcome:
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


def _scale(arguments: Namespace, screen: Screen) -> Outcome:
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
    # The script's own output would garble a line of progress.
    return shown(screen, [scale.scale(plan)])


def _doctor(arguments: Namespace, screen: Screen) -> Outcome:
    if arguments.ranks is None:
        return shown(screen, [doctor.doctor(screen.progress)])
    with blaming_usage():
        gpus = torchrun.require_room([arguments.ranks], arguments.share)
    checkup = doctor.doctor(screen.progress)
    try:
        return shown(screen, [all_reduce.add_to(checkup, arguments.ranks, gpus, screen.progress)])
    except RuntimeError as error:
        raise Failure(f"all-reduce could not be timed: {error}", FAILED) from None


COMMANDS: dict[str, Callable[[Namespace, Screen], Outcome]] = {
    "time": _time,
    "cold": _cold,
    "verify": _verify,
    "diff": _diff,
    "loader": loader.tune_loader,
    "demo": lambda _, screen: shown(screen, demo_workloads.demo(screen.progress)),
    "doctor": _doctor,
    "scale": _scale,
    "report": _report,
}
