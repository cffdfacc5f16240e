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
    flags.add_statements(parser)
    flags.add_code_options(parser)
    purpose = "compile caches: a copy of yours (default), empty, or filled by one earlier run"
    parser.add_argument("--caches", choices=CACHES, default="current", help=purpose)
    flags.add_count(parser, "--calls", "how many calls to show one by one", 5)
    flags.add_duration(parser, "--timeout", "kill the new process after this long", "10min")
    flags.exports(parser, *flags.TRACKERS)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        if len(arguments.statements) > 1:
            raise ValueError("give one statement, in quotes; join several lines with ';'")
        code = arguments.statements[0], "\n".join(arguments.setup), arguments.before_each
        request = Request(*code, arguments.calls, arguments.timeout)
        name = (arguments.name or [None])[-1]
        try:
            return shown(screen, [api.run(request, name, arguments.caches)])
        except ChildError as error:
            raise Failure(error.problem, FAILED, error.evidence or "") from None


_PURPOSE = "show what a first call in a new process spends its time on"
COMMAND = Command(_PURPOSE, flags.MATMUL, _add_flags, _handle)
