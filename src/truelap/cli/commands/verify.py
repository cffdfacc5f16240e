from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial

from truelap.cli import files, flags, values
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import blaming_code, blaming_usage
from truelap.cli.terminal import Screen
from truelap.core.log import progress
from truelap.features.correctness import api
from truelap.features.correctness.result import Verification
from truelap.results.base import Result


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_factory(parser, "(fn, args): the function to check, and its arguments")
    add = partial(flags.add_text, parser)
    add("--reference", metavar="NAME", help="the function in FILE that gives the right result")
    add("--devices", "--device", metavar="LIST", help="such as cpu,cuda:1 (default: all devices)")
    add("--device-arg", metavar="NAME", help="fn's keyword argument that takes a GPU's index")
    purpose = flags.TOLERANCE_HELP
    parser.add_argument("--tolerance", type=values.tolerance, metavar="ERROR", help=purpose)
    flags.add_duration(parser, "--budget", "the most time to spend on each timing", "0.3s")
    parser.add_argument("--plot", metavar="FILE", help="draw values and errors as .png or .svg")


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        path, factory = files.split_target(arguments.target)
    with blaming_code():
        progress(f"loading {path.name}")
        script = files.import_script(path)
        settings = api.VerifyOptions(
            arguments.reference and files.function_in(script, arguments.reference),
            arguments.devices and arguments.devices.replace(",", " ").split(),
            arguments.device_arg,
            arguments.tolerance,
            arguments.name or f"{path.name}:{factory}",
            arguments.budget,
        )
        made = files.function_in(script, factory)()
        is_pair = isinstance(made, (tuple, list)) and len(made) == 2
        if not (is_pair and isinstance(made[1], (tuple, list))):
            raise ValueError(f"{factory}() must return (fn, args), with args a tuple such as (x,)")
        result = api.run(made[0], tuple(made[1]), settings)
    return shown(screen, [result])


def _any_call_returned(results: Sequence[Result]) -> bool:
    return any(not row.raised for v in results if isinstance(v, Verification) for row in v.rows)


_PURPOSE = "check a function's result on every device"
_EXAMPLE = "model.py:make --plot errors.png"
COMMAND = Command(_PURPOSE, _EXAMPLE, _add_flags, _handle, has_measured=_any_call_returned)
