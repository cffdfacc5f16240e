from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from truelap.cli import flags
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import FAILED, Failure, blaming_usage
from truelap.cli.terminal import Screen
from truelap.features.optimization.result import Optimization
from truelap.results.base import Result
from truelap.system import foreground


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_duration(parser, "--budget", "about the most time to spend", "5m")
    parser.add_argument("--exact", action="store_true", help="try nothing that lowers precision")
    flags.add_program(parser)
    parser.set_defaults(steps=None)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    from truelap.features.optimization import api  # only now, as it loads NumPy
    from truelap.features.optimization.trials.orders import TrialFailed

    with blaming_usage():
        words, name = flags.program_in(arguments)
        api.require_options(arguments.budget, arguments.exact)
    try:
        with foreground.termination_as_interrupt():
            result = api.optimize_script(words, name, arguments.budget, arguments.exact)
    except TrialFailed as failure:
        problem = f"{name} cannot be optimized: {failure.reason}"
        raise Failure(problem, FAILED, failure.evidence or "") from None
    return shown(screen, [result])


def _any_trial(results: Sequence[Result]) -> bool:
    return any(
        isinstance(each, Optimization)
        and (each.trials or not (each.interrupted or each.out_of_budget))
        for each in results
    )


_PURPOSE = "find the remedies that make an unchanged script faster, and prove them"
COMMAND = Command(_PURPOSE, "-o plan.json train.py", _add_flags, _handle, has_measured=_any_trial)
