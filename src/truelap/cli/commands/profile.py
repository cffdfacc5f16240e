from argparse import ArgumentParser, Namespace

from truelap.cli import flags
from truelap.cli.command import Command, Outcome
from truelap.cli.failures import FAILED, Failure, blaming_usage
from truelap.cli.terminal import Screen
from truelap.features.profiling import parent
from truelap.results.base import Result


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_count(parser, "--skip", "let at least N steps pass first")
    purpose = "also say what limits each operator's kernels"
    parser.add_argument("--explain", action="store_true", help=purpose)
    flags.exports(parser, "perfetto")
    flags.add_program(parser)
    parser.set_defaults(steps=None)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        words, name = flags.program_in(arguments)
        if (skip := arguments.skip or 0) < 0:
            raise ValueError(f"--skip must be 0 or more, not {skip}")
    profiles, status, why_not = parent.profile(words, name, skip, arguments.explain)
    if not profiles:
        raise Failure(why_not, status if status > 0 else FAILED)
    # A rank that ran out of memory says most; otherwise ranks are much alike.
    screen.show(min(profiles, key=lambda each: each.ok))
    if len(profiles) > 1:
        screen.show(f"That was one of {len(profiles)} processes; -o saves the profiles of all.")
    return Outcome(list[Result](profiles), status)


_PURPOSE = "give an unchanged script's step to modules, operators and lines"
COMMAND = Command(_PURPOSE, "-o profile.html train.py", _add_flags, _handle, reports_on_stderr=True)
