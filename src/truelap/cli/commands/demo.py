import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from truelap.cli import flags
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.terminal import Screen
from truelap.features.profiling.demo_step import profiled_transformer
from truelap.features.timing import demo_workloads
from truelap.results.base import Result


def _add_flags(parser: ArgumentParser) -> None:
    flags.exports(parser, *flags.EXPORTS)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    return shown(screen, _results())


def _results() -> Iterator[Result]:
    if demo_workloads.has_pytorch() and sys.platform != "win32":
        # Only now: `--help` loads every command, and this needs NumPy and a POSIX system.
        from truelap.features.optimization.demo_search import optimized_network

        yield optimized_network()
    yield from demo_workloads.demo()
    if demo_workloads.has_pytorch():
        yield profiled_transformer()


_PURPOSE = "optimize, time and profile built-in workloads on this machine's best device"
COMMAND = Command(_PURPOSE, "-o demo.html", _add_flags, _handle)
