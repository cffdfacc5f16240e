"""Timing one statement, comparing several, or sweeping them: for `truelap time` and the magics."""

import argparse
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from truelap.cli import flags, values
from truelap.cli.axis import axis, is_numbers
from truelap.core.estimate import CLOCKS
from truelap.core.log import progress
from truelap.features.comparison import api as compare
from truelap.features.comparison.api import Callables, Rules
from truelap.features.profiling import api as profile
from truelap.features.sweeps import api as sweep
from truelap.features.sweeps.point import Design, Timeable
from truelap.features.timers import api as methods
from truelap.features.timing import api as bench
from truelap.features.timing.options import Options
from truelap.introspect.statement import Program, one_line
from truelap.measure.workload import Workload
from truelap.results.base import Result

Measurement = Callable[[], Result]
_Build = Callable[[], tuple[Program, Callables]]  # compiles the setup and the statements afresh


def add_timing_options(parser: ArgumentParser) -> list[argparse.Action]:
    """Add the options that `truelap time` and the magics share, and return their actions."""
    actions = []

    def add(flag: str, purpose: str, **settings: Any) -> None:
        actions.append(parser.add_argument(flag, help=purpose, **settings))

    add_time = partial(add, type=values.seconds, metavar="TIME")
    add_amount = partial(add, type=values.unicode_text, metavar="N")
    actions += flags.add_code_options(parser)
    add("--device", "cpu, cuda or cuda:N (default: those in use)")
    purpose = "cold flushes the GPU's L2 cache before each call (default: warm)"
    add("--cache", purpose, choices=("warm", "cold"), default="warm")
    add_time("--warmup", "how long to warm up (default: until times settle)")
    add_time("--budget", "the most time to spend (default: 1s, or 5s to compare statements)")
    purpose = "add kernels' limits, a roofline, peak memory and a CUDA graph's gain "
    purpose += "(default: on for one statement, without --profile)"
    add("--explain", purpose, action=argparse.BooleanOptionalAction)
    add_amount("--flops", "a call's FLOPs, such as 2e9, 2G or, with -P, 2*n**3")
    add_amount("--nbytes", "the bytes that a call moves, such as 64MB")
    add_amount("--items", "the items that a call handles, for items/s")
    add_time("--sustain", "also run nonstop this long, for the GPU's clock speed, power and energy")
    add("--threads", "also call from N threads at once", type=values.count, metavar="N", default=1)
    add("--methods", "instead, show what each common way of timing reads", action="store_true")
    purpose = "instead, give the time and memory to modules, operators and lines"
    add("--profile", purpose, action="store_true")
    purpose = "sweep: time the code for each value of the variable NAME; may repeat"
    add("-P", purpose, dest="axes", type=axis, action="append", metavar="NAME=A,B")
    add("--clock", flags.CLOCK_HELP, choices=CLOCKS)
    purpose = "times that differ by less than this are equivalent (default: 1%%)"
    add("--band", purpose, type=values.share, metavar="SHARE")
    add("--no-check", "do not compare the statements' outputs", dest="check", action="store_false")
    purpose = "compare the outputs on the given values only, and not on new ones"
    add("--check-given", purpose, dest="check", action="store_const", const="given")
    add("--tolerance", flags.TOLERANCE_HELP, type=values.tolerance, metavar="ERROR")
    return actions


def prepare(arguments: Namespace, namespace: dict[str, Any] | None = None) -> Measurement:
    """Check the arguments without running the user's code; return a function that measures it."""
    several, names = len(arguments.statements) > 1, _names(arguments)
    _require_compatible(arguments, several)
    band = Rules.band if arguments.band is None else arguments.band
    rules = Rules(band, arguments.check, arguments.clock, arguments.tolerance)
    budget = arguments.budget
    if budget is None:
        budget = compare.DEFAULT_BUDGET if several and not arguments.axes else Options.budget
    name = " vs ".join(names)
    options = Options(name, arguments.device, arguments.cache, arguments.warmup, budget)
    from_shell = namespace is None  # the magics pass the user's variables

    def build() -> tuple[Program, Callables]:
        given = None if namespace is None else dict(namespace)
        program = Program("\n".join(arguments.setup), arguments.before_each, given)
        try:
            statements = [program.add(statement) for statement in arguments.statements]
        except ValueError as error:  # most likely the shell has split a statement into words
            hint = "; each argument is one statement, in quotes" if several and from_shell else ""
            raise ValueError(f"{error}{hint}") from None
        return program, compare.named(names, statements, "--name, once for each")

    program, candidates = build()
    if arguments.axes:
        return _sweep(arguments, build, options, rules)
    is_plain = not (several or arguments.methods or arguments.profile)
    options = replace(
        options,
        sustain=arguments.sustain,
        threads=arguments.threads,
        explain=is_plain if arguments.explain is None else arguments.explain,
        flops=arguments.flops and values.amount_at(arguments.flops, {}),
        nbytes=arguments.nbytes and values.amount_at(arguments.nbytes, {}),
        items=arguments.items and values.amount_at(arguments.items, {}),
    )

    def run() -> Result:
        progress("setup")
        program.run_setup()
        first, inputs = Workload(candidates[names[0]], (), program.before_each), program.inputs
        if several:
            return compare.run(candidates, (), first.setup, options, rules, inputs)
        if arguments.profile:
            return profile.run(first, replace(options, name=name))
        if arguments.methods:
            return methods.run(first, options, inputs)
        return bench.run(first, options, inputs)

    return run


def _sweep(arguments: Namespace, build: _Build, options: Options, rules: Rules) -> Measurement:
    axes = dict(arguments.axes)
    if len(axes) < len(arguments.axes):
        raise ValueError("an axis is given twice; list all its values in one -P")
    sweep.require_axes(axes)
    if len(arguments.statements) > 1 and is_numbers(first := arguments.statements[0]):
        problem = f"{first!r} was taken for a statement"
        raise ValueError(f'{problem}; quote values that have spaces, as in -P "n=1, 2, 4"')
    code = [*arguments.setup, arguments.before_each or "", *arguments.statements]
    if unused := axes.keys() - set(re.findall(r"\w+", " ".join(code))):
        raise ValueError(f"the code does not use the axis {min(unused)!r}")

    def make(point: dict[str, Any]) -> Timeable:
        program, candidates = build()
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


def _require_compatible(arguments: Namespace, several: bool) -> None:
    """Refuse an option that would have no effect, since the user expects it to have one."""
    given = {
        "several statements": several,
        "-P": bool(arguments.axes),
        "--cache cold": arguments.cache == "cold",
        "--threads": arguments.threads != 1,
        "--explain": arguments.explain is True,
        "--no-check": arguments.check is False,
        "--check-given": arguments.check == "given",
    }
    optional = "before_each", "sustain", "flops", "nbytes", "items", "band", "tolerance", "clock"
    for option in optional:
        given[f"--{option.replace('_', '-')}"] = getattr(arguments, option) is not None
    if arguments.methods and (clash := next(filter(given.get, given), None)):
        raise ValueError(f"--methods times plain loops, so it cannot be combined with {clash}")
    others = given | {"--methods": arguments.methods, "--before-each": False, "--explain": False}
    others |= {f"--{name}": getattr(arguments, name) is not None for name in ("budget", "warmup")}
    if arguments.profile and (clash := next(filter(others.get, others), None)):
        raise ValueError(f"--profile cannot be combined with {clash}")
    for option in ("--sustain", "--threads", "--explain"):
        if given[option] and given["-P"]:
            raise ValueError(f"{option} cannot be combined with -P")
    for_comparing = ["--band", "--tolerance", "--no-check", "--check-given"]
    for option in for_comparing if given["-P"] else [*for_comparing, "--clock"]:
        if given[option] and not several:
            raise ValueError(f"{option} needs several statements to compare")
    if given["--items"] and several and not given["-P"]:
        raise ValueError("--items needs one statement, or -P")
