from argparse import ArgumentParser, Namespace
from functools import partial

from truelap.cli import flags
from truelap.cli.command import Command, Outcome, any_time, outcome_of, shown
from truelap.cli.failures import blaming_child, blaming_code, blaming_usage
from truelap.cli.statements import add_timing_options, prepare
from truelap.cli.terminal import Screen
from truelap.core.checks import require_amount, require_count
from truelap.core.log import progress
from truelap.render.text import to_text
from truelap.results.base import Result
from truelap.results.benchmarks import across_processes
from truelap.system.children import call_in_child


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_statements(parser)
    add_timing_options(parser)
    flags.add_count(parser, "--processes", "repeat in N new processes, for `truelap diff`", 1)
    flags.add_duration(parser, "--timeout", "with --processes, kill each after this long", "60min")
    parser.add_argument("--plot", metavar="FILE", help="draw a sweep as .png or .svg")
    flags.exports(parser, *flags.EXPORTS)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        run = prepare(arguments)
        require_count("--processes", arguments.processes)
        require_amount("--timeout", arguments.timeout, "seconds", positive=True)
        if arguments.plot and not arguments.axes:
            raise ValueError("--plot needs -P")
        if arguments.perfetto and arguments.axes:
            raise ValueError("--perfetto cannot be combined with -P: a sweep keeps no timelines")
    if arguments.processes > 1:
        return _in_processes(arguments, screen)
    with blaming_code():
        result = run()
    return shown(screen, [result])


def _in_processes(arguments: Namespace, screen: Screen) -> Outcome:
    """Repeat the command in new processes, one after another."""
    results: list[Result] = []
    measure = partial(_measure, arguments)
    for number in range(1, arguments.processes + 1):
        progress(which := f"process {number} of {arguments.processes}")
        with blaming_child(which):
            result = call_in_child(measure, arguments.timeout, arguments.timeout)
        if not results or not result.ok:
            screen.show(result)
        results.append(result)
    if across := across_processes(results, "the first is shown above"):
        screen.show(to_text(across))
    return outcome_of(results)


def _measure(arguments: Namespace) -> Result:
    return prepare(arguments)()


_PURPOSE = "time a Python statement, or compare several"
COMMAND = Command(_PURPOSE, flags.MATMUL, _add_flags, _handle, has_measured=any_time)
