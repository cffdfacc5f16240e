"""`truelap cold`."""

from argparse import ArgumentParser, Namespace

from truelap.cli import flags
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import FAILED, Failure, blaming_usage
from truelap.cli.terminal import Screen
from truelap.features.cold import api
from truelap.features.cold.messages import Request
from truelap.features.cold.result import CACHES
from truelap.system.children import ChildError


def _add_flags(parser: ArgumentParser) -> None:
    flags.takes_statements(parser)
    flags.code_options(parser.add_argument)
    parser.add_argument(
        "--caches",
        choices=CACHES,
        default="current",
        help="compile caches: a copy of yours (default), none, or filled by an earlier run",
    )
    flags.a_count(parser, "--calls", "calls to show one by one", 5)
    flags.a_duration(parser, "--timeout", "when to end the process", "10min")
    flags.exports(parser, *flags.TRACKERS)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        if len(arguments.statements) > 1:
            raise ValueError("give one statement, in quotes; join several lines with ';'")
        code = arguments.statements[0], "\n".join(arguments.setup), arguments.before_each
        request = Request(*code, arguments.calls, arguments.timeout)
        name = (arguments.name or [None])[-1]
        try:
            return shown(screen, [api.run(request, name, arguments.caches, screen.progress)])
        except ChildError as error:
            raise Failure(error.problem, FAILED, error.evidence or "") from None


COMMAND = Command(
    "show where a statement's first call goes, in a new process", flags.MATMUL, _add_flags, _handle
)
