from argparse import ArgumentParser, Namespace

from truelap.cli import flags
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.terminal import Screen
from truelap.features.timing.demo_workloads import demo


def _add_flags(parser: ArgumentParser) -> None:
    flags.exports(parser, *flags.EXPORTS)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    return shown(screen, demo())


_PURPOSE = "time built-in workloads on this machine's best device"
COMMAND = Command(_PURPOSE, "-o demo.html", _add_flags, _handle)
