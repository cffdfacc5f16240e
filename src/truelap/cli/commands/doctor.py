from argparse import ArgumentParser, Namespace

from truelap.cli import flags
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import FAILED, Failure, blaming_usage
from truelap.cli.terminal import Screen
from truelap.features.distributed import torchrun
from truelap.features.doctor import all_reduce
from truelap.features.doctor.api import doctor


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_count(parser, "--ranks", "also time all-reduce on N ranks")
    flags.add_share_gpus(parser)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    if arguments.ranks is None:
        return shown(screen, [doctor()])
    with blaming_usage():
        gpus = torchrun.require_room([arguments.ranks], arguments.share)
    checkup = doctor()
    try:
        return shown(screen, [all_reduce.add_to(checkup, arguments.ranks, gpus)])
    except RuntimeError as error:
        raise Failure(f"all-reduce could not be timed: {error}", FAILED) from None


_PURPOSE = "show the devices and their peak rates, and check the clocks"
COMMAND = Command(_PURPOSE, "--ranks 2", _add_flags, _handle)
