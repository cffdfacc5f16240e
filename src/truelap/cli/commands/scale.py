from argparse import ArgumentParser, Namespace
from functools import partial

from truelap.cli import flags, values
from truelap.cli.command import Command, Outcome, any_time, shown
from truelap.cli.failures import blaming_usage
from truelap.cli.terminal import Screen
from truelap.core.checks import require_amount, require_count
from truelap.features.distributed import torchrun
from truelap.features.distributed.scaling.api import ScalePlan, scale
from truelap.features.distributed.scaling.result import ScalingKind


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_list = partial(add, type=values.counts, metavar="LIST")
    add_list("--ranks", required=True, help="the numbers of ranks to run, such as 1,2,4")
    flags.add_count(parser, "--steps", "end each run after N steps", 100)
    purpose = "time this truelap.lap instead of the steps"
    flags.add_text(parser, "--lap", metavar="NAME", help=purpose)
    purpose = "strong: ranks split one batch; weak: each has its own (default: as observed)"
    add("--scaling", choices=("strong", "weak"), help=purpose)
    flags.add_count(parser, "--threads", "CPU threads for each rank, the same in every run")
    add_list("--project", default=[], help="further numbers of ranks to predict the speed of")
    flags.add_duration(parser, "--timeout", "end a run after this long without progress", "5min")
    flags.add_share_gpus(parser)
    flags.exports(parser, *flags.TRACKERS)
    flags.add_program(parser)


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        words, name = flags.program_in(arguments)
        require_amount("--timeout", arguments.timeout, "seconds", positive=True)
        threads = torchrun.threads_for(max(arguments.ranks) or 1)
        require_count("--threads", threads if arguments.threads is None else arguments.threads)
        if 0 in arguments.project:
            raise ValueError("--project takes counts of 1 or more")
        plan = ScalePlan(
            words,
            name,
            arguments.ranks,
            gpus=torchrun.require_room(arguments.ranks, arguments.share),
            threads=arguments.threads or threads,
            steps=arguments.steps,
            timeout=arguments.timeout,
            lap=arguments.lap,
            scaling=arguments.scaling and ScalingKind(arguments.scaling),
            project=arguments.project,
        )
    # No progress line is shown, as the script's own output would garble it.
    return shown(screen, [scale(plan)])


_PURPOSE = "show how a script scales over several numbers of ranks"
COMMAND = Command(_PURPOSE, "--ranks 1,2 train.py", _add_flags, _handle, has_measured=any_time)
