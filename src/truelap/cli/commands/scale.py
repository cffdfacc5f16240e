"""`truelap scale`."""

from argparse import ArgumentParser, Namespace

from truelap.cli import flags, values
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import blaming_usage
from truelap.cli.terminal import Screen
from truelap.core.checks import require_amount, require_count
from truelap.features.distributed import torchrun
from truelap.features.distributed.scaling.api import ScalePlan, scale
from truelap.features.distributed.scaling.result import ScalingKind


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=values.counts, metavar="LIST", required=True, help="such as 1,2,4")
    flags.a_count(parser, "--steps", "steps at each size", 100)
    add("--lap", metavar="NAME", help="time this lap instead of the steps")
    add(
        "--scaling",
        choices=("strong", "weak"),
        help="whether ranks share one batch or each has its own (default: as observed)",
    )
    flags.a_count(parser, "--threads", "for each rank, at every size")
    add("--project", type=values.counts, metavar="LIST", default=[], help="sizes to predict")
    flags.a_duration(parser, "--timeout", "how long all ranks may stand still", "5min")
    flags.may_share(parser)
    flags.exports(parser, *flags.TRACKERS)
    flags.takes_a_program(parser)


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
    # The script's own output would garble a line of progress.
    return shown(screen, [scale(plan)])


COMMAND = Command(
    "run a script at several numbers of ranks", "--ranks 1,2 train.py", _add_flags, _handle
)
