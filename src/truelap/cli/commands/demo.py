"""`truelap demo`."""

from argparse import ArgumentParser, Namespace

from truelap.cli import flags
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.destinations import EXPORTS
from truelap.cli.terminal import Screen
from truelap.features.timing.demo_workloads import demo


def _add_flags(parser: ArgumentParser) -> None:
    flags.exports(parser, *EXPORTS)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    return shown(screen, demo(screen.progress))


COMMAND = Command(
    "time built-in workloads on the best device here", "-o demo.html", _add_flags, _handle
)
