import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from truelap.cli import flags
from truelap.cli.command import Command, Outcome, shown
from truelap.cli.failures import FAILED, Failure, blaming_usage
from truelap.cli.terminal import Screen
from truelap.features.profiling import parent
from truelap.results.base import Result
from truelap.trace.exported.stream import has_traces_suffix, looks_like_a_trace


def _add_flags(parser: ArgumentParser) -> None:
    flags.add_count(parser, "--skip", "let at least N of a script's steps pass first")
    _add_shared_flags(parser)
    flags.add_program(parser)
    parser.usage = f"{parser.usage}\n       {parser.prog} [options] TRACE...|FOLDER"
    parser.set_defaults(steps=None)


def _add_flags_for_traces(parser: ArgumentParser) -> None:
    _add_shared_flags(parser)
    flags.add_text(parser, "--name", help="the result's name")
    purpose = "torch.profiler's .json or .json.gz files of one job, or their folder"
    parser.add_argument("traces", metavar="TRACE", nargs="+", help=purpose)


def _add_shared_flags(parser: ArgumentParser) -> None:
    purpose = "also say what limits each operator's kernels, as is always done for a trace"
    parser.add_argument("--explain", action="store_true", help=purpose)
    flags.exports(parser, "perfetto")


def _handle(arguments: Namespace, screen: Screen) -> Outcome:
    with blaming_usage():
        words, name = flags.program_in(arguments)
        if (skip := arguments.skip or 0) < 0:
            raise ValueError(f"--skip must be 0 or more, not {skip}")
    profiles, status, why_not = parent.profile(words, name, skip, arguments.explain)
    if not profiles:
        raise Failure(why_not, status if status > 0 else FAILED)
    # A rank that ran out of memory says most; otherwise ranks are much alike.
    screen.show(min(profiles, key=lambda each: each.ok))
    if len(profiles) > 1:
        screen.show(f"That was one of {len(profiles)} processes; -o saves the profiles of all.")
    return Outcome(list[Result](profiles), status)


def _handle_traces(arguments: Namespace, screen: Screen) -> Outcome:
    from truelap.features.profiling.traces.api import read  # only now, as it loads NumPy

    with blaming_usage():
        found = read(arguments.traces, arguments.name)
    return shown(screen, [found])


def _if_traces(arguments: Namespace) -> Command | None:
    """A script's arguments are its own, whereas options may follow a trace."""
    words = [word for word in arguments.program if word != "--"]
    if arguments.module is not None or not words:
        return None
    first = Path(words[0]).expanduser()
    if os.path.isdir(first):  # Python runs a folder that has a main module
        is_traces = not os.path.exists(first / "__main__.py")
    else:
        is_traces = has_traces_suffix(first.name) or words[0].endswith(("/", "*"))
        is_traces |= first.suffix != ".py" and looks_like_a_trace(first)
    return _FOR_TRACES if is_traces else None


_PURPOSE = "give a script's or a saved trace's step to modules, operators and lines"
_FOR_TRACES = Command(_PURPOSE, "traces/ -o profile.html", _add_flags_for_traces, _handle_traces)
COMMAND = Command(
    _PURPOSE,
    "-o profile.html train.py",
    _add_flags,
    _handle,
    reports_on_stderr=True,
    other_form=_if_traces,
)
