"""Timing one statement, comparing several, or sweeping them: for `truelap time` and the magics."""

import argparse
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from truelap.cli import flags, values
from truelap.core.estimate import CLOCKS
from truelap.core.log import Progress
from truelap.features.comparison import api as compare
from truelap.features.comparison.api import Callables, Rules
from truelap.features.sweeps import api as sweep
from truelap.features.sweeps.point import Design, Timeable
from truelap.features.timers import api as methods
from truelap.features.timing import api as bench
from truelap.features.timing.options import Options
from truelap.introspect.statement import Program, one_line
from truelap.results.base import Result

Measurement = Callable[[Progress], Result]


def add_timing_options(parser: ArgumentParser) -> list[argparse.Action]:
    """Those that the command and the magics share."""
    actions = []

    def add(*names: str, **settings: Any) -> None:
        actions.append(parser.add_argument(*names, **settings))

    flags.code_options(add)
    add("--device", help="cpu, cuda or cuda:N (default: those in use)")
    add(
        "--cache", choices=("warm", "cold"), default="warm", help="cold flushes L2 before each call"
    )
    add(
        "--warmup",
        type=values.seconds,
        metavar="TIME",
        help="how long (default: until times settle)",
    )
    add(
        "--budget",
        type=values.seconds,
        metavar="TIME",
        help="the most to spend (1s; 5s to compare)",
    )
    add(
        "--explain",
        action=argparse.BooleanOptionalAction,
        help="roofline, peak memory and a CUDA graph's gain (default: for one statement)",
    )
    add("--flops", metavar="N", help="a call's FLOPs: 2e9, 2G or, with -P, 2*n**3")
    add("--nbytes", metavar="N", help="the bytes it moves, as in 64MB")
    add("--items", metavar="N", help="with -P, the items it handles")
    add(
        "--sustain",
        type=values.seconds,
        metavar="TIME",
        help="also run this long: clock, power, energy",
    )
    add(
        "--threads",
        type=values.count,
        metavar="N",
        default=1,
        help="also call from N threads at once",
    )
    add("--methods", action="store_true", help="show what each common way of timing reads")
    add(
        "-P",
        dest="axes",
        type=values.axis,
        action="append",
        metavar="NAME=A,B",
        help="sweep a variable of the setup and the statements; may repeat",
    )
    add("--clock", choices=CLOCKS, help=flags.CLOCK)
    add(
        "--band",
        type=values.share,
        metavar="SHARE",
        help="what counts as equivalent (default: 1%%)",
    )
    add("--no-check", dest="check", action="store_false", help="do not compare the outputs")
    add("--tolerance", type=values.tolerance, metavar="ERROR", help=flags.TOLERANCE)
    return actions


def prepare(arguments: Namespace, namespace: dict[str, Any] | None = None) -> Measurement:
    """Check all that can be checked without running the user's code."""
    several, names = len(arguments.statements) > 1, _names(arguments)
    _require_fitting(arguments, several)
    band = Rules.band if arguments.band is None else arguments.band
    rules = Rules(band, arguments.check, arguments.clock, arguments.tolerance)
    budget = compare.DEFAULT_BUDGET if several and not arguments.axes else Options.budget
    options = Options(
        " vs ".join(names),
        arguments.device,
        arguments.cache,
        arguments.warmup,
        budget if arguments.budget is None else arguments.budget,
    )

    def load() -> tuple[Program, Callables]:
        given = None if namespace is None else dict(namespace)
        program = Program("\n".join(arguments.setup), arguments.before_each, given)
        try:
            statements = [program.add(statement) for statement in arguments.statements]
        except ValueError as error:  # most likely the shell has split one into words
            hint = "; each argument is one statement, in quotes" * (several and namespace is None)
            raise ValueError(f"{error}{hint}") from None
        return program, compare.named(names, statements, "--name, once for each")

    program, candidates = load()
    if arguments.axes:
        return _sweep(arguments, load, options, rules)
    options = replace(
        options,
        sustain=arguments.sustain,
        threads=arguments.threads,
        explain=not (several or arguments.methods)
        if arguments.explain is None
        else arguments.explain,
        flops=arguments.flops and values.amount_at(arguments.flops, {}),
        nbytes=arguments.nbytes and values.amount_at(arguments.nbytes, {}),
    )

    def run(progress: Progress) -> Result:
        progress("setup")
        program.run_setup()
        fn, setup, inputs = candidates[names[0]], program.before_each, program.inputs
        if several:
            return compare.run(candidates, (), setup, options, rules, progress, inputs)
        if arguments.methods:
            return methods.run(fn, (), options, progress, inputs)
        return bench.run(fn, (), setup, options, progress, inputs)

    return run


def _sweep(
    arguments: Namespace,
    load: Callable[[], tuple[Program, Callables]],
    options: Options,
    rules: Rules,
) -> Measurement:
    axes = dict(arguments.axes)
    if len(axes) < len(arguments.axes):
        raise ValueError("an axis is given twice; list all its values in one -P")
    sweep.require_axes(axes)
    code = [*arguments.setup, arguments.before_each or "", *arguments.statements]
    if unused := axes.keys() - set(re.findall(r"\w+", " ".join(code))):
        raise ValueError(f"the code does not use the axis {min(unused)!r}")

    def make(point: dict[str, Any]) -> Timeable:
        program, candidates = load()
        program.run_setup(**point)
        code = candidates if len(candidates) > 1 else next(iter(candidates.values()))
        return Timeable(code, program.before_each, program.inputs)

    given = {key: text for key in sweep.UNITS if (text := getattr(arguments, key))}
    amounts = {key: partial(values.amount_at, text) for key, text in given.items()}
    return partial(sweep.run, Design(make, axes, options, rules, amounts))


def _names(arguments: Namespace) -> list[str]:
    statements, given = arguments.statements, arguments.name
    if given and len(statements) == 1:
        return [given[-1]]
    if given and len(given) != len(statements):
        raise ValueError(f"give --name once for each of the {len(statements)} statements")
    return list(given or map(one_line, statements))


def _require_fitting(arguments: Namespace, several: bool) -> None:
    """An option that would have no effect is refused, since its user expects one."""
    given = {
        "several statements": several,
        "-P": bool(arguments.axes),
        "--cache cold": arguments.cache == "cold",
        "--threads": arguments.threads != 1,
        "--explain": arguments.explain is True,
        "--no-check": arguments.check is False,
    }
    for option in (
        "before_each",
        "sustain",
        "flops",
        "nbytes",
        "items",
        "band",
        "tolerance",
        "clock",
    ):
        given[f"--{option.replace('_', '-')}"] = getattr(arguments, option) is not None
    if arguments.methods and (clash := next(filter(given.get, given), None)):
        raise ValueError(f"--methods times plain loops, so it cannot be combined with {clash}")
    for option in ("--sustain", "--threads", "--explain"):
        if given[option] and given["-P"]:
            raise ValueError(f"{option} cannot be combined with -P")
    for option in ("--band", "--tolerance", "--no-check", *["--clock"] * (not given["-P"])):
        if given[option] and not several:
            raise ValueError(f"{option} needs several statements to compare")
    if given["--items"] and not given["-P"]:
        raise ValueError("--items needs -P")
