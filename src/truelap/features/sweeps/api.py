"""`sweep`: one or several candidates over every combination of some axes."""

import gc
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from numbers import Integral, Real
from typing import Any

from truelap.backends import cupy, devices, pytorch
from truelap.core.checks import name_of, require_amount, require_plain_callable
from truelap.core.log import stage
from truelap.features.comparison.api import Rules
from truelap.features.sweeps.analysis import crossovers
from truelap.features.sweeps.point import Design, PointMeasurement, Timeable
from truelap.features.sweeps.result import Point, Sweep
from truelap.features.timing.options import Options
from truelap.results.findings import Finding, within

UNITS = {"flops": "FLOP/s", "nbytes": "B/s", "items": "items/s"}
_OPTIONS = ("name", "device", "cache", "warmup", "budget")
_RULES = ("band", "check", "clock", "tolerance")


def sweep(make: Callable[..., Any], /, **axes: Any) -> Sweep:
    """Time what `make(**point)` returns, a callable or {name: callable}, at every point.

    A keyword whose value is a list (or range, or the like) is an axis. These are options, unless
    given a list or named by `make`:
        flops, nbytes, items: A call's amount, for throughput: a number, or a function of some axes.
        clock: "wall" (the default), "host", "pipelined" or "device".
        band, check, tolerance: As in `compare`.
        name, device, cache, warmup, budget: As in `bench`; the budget is for each point.

    A point that fails is recorded, and the sweep goes on. Ctrl-C returns what is done.
    """
    require_plain_callable(make, "make")
    wanted = _parameters(make)

    def take(names: Iterable[str]) -> dict[str, Any]:
        given = (name for name in names if name in axes and name not in wanted)
        return {name: axes.pop(name) for name in given if not _is_series(axes[name])}

    options, rules = Options(**{"name": name_of(make), **take(_OPTIONS)}), Rules(**take(_RULES))
    amounts = {key: _amount(value) for key, value in take(UNITS).items()}
    series = {name: list(v) if _is_series(v) else [v] for name, v in axes.items()}
    require_axes(series)
    if wanted:
        try:
            inspect.signature(make).bind(**series)
        except TypeError as error:
            raise TypeError(f"{name_of(make)} does not fit the axes: {error}") from None
    return run(Design(lambda point: Timeable(make(**point)), series, options, rules, amounts))


def require_axes(axes: Mapping[str, list[Any]]) -> None:
    if not axes:
        raise ValueError("a sweep needs at least one axis, such as n=[256, 1024]")
    for name, values in axes.items():
        labels = Counter(repr(_label(value)) for value in values)
        if not values:
            raise ValueError(f"the axis {name!r} is empty")
        if twice := [label for label, count in labels.items() if count > 1]:
            raise ValueError(f"the axis {name!r} has {twice[0]} twice")


def run(design: Design) -> Sweep:
    devices.resolve(design.options.device)
    points = [dict(zip(design.axes, p, strict=True)) for p in product(*design.axes.values())]
    amounts = [_amounts_at(design, point) for point in points]  # up front, so errors show early
    rows: list[Point] = []
    findings: dict[str, Finding] = {}
    environment: dict[str, Any] = {}
    interrupted = False
    try:
        for number, (point, amount) in enumerate(zip(points, amounts, strict=True), 1):
            blank = Point({axis: _label(value) for axis, value in point.items()}, None)
            outcome = PointMeasurement(design, blank, amount)
            with stage(f"point {number} of {len(points)}: {blank.name}"):
                outcome.measure(point)
            rows += outcome.rows
            environment = outcome.environment or environment
            for finding in outcome.findings:
                first_seen = within(finding, f"First at {blank.name}", point=blank.name)
                findings.setdefault(finding.code, first_seen)
            if any(row.error for row in outcome.rows):
                gc.collect()  # the point may have run out of memory, so free all that can be freed
                pytorch.release_pool()
                cupy.release_pool()
    except KeyboardInterrupt:
        interrupted = True
    return Sweep(
        name=design.options.name or "sweep",
        rows=tuple(rows),
        crossovers=tuple(crossovers(rows, design.rules.band)),
        clock=design.clock,
        cache=design.options.cache,
        interrupted=interrupted,
        findings=tuple(findings.values()),
        environment=environment,
    )


def _is_series(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes))


def _parameters(fn: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return {}


def _amount(given: Any) -> Callable[[dict[str, Any]], float]:
    """A function from a point to its amount, which was `given` as a number or as a function."""
    if not callable(given):
        return lambda point: given
    wanted = _parameters(given)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
    return lambda point: given(**{k: v for k, v in point.items() if takes_all or k in wanted})


def _amounts_at(design: Design, point: dict[str, Any]) -> dict[str, float]:
    amounts = {key: amount(point) for key, amount in design.amounts.items()}
    for key, value in amounts.items():
        require_amount(key, value, UNITS[key].removesuffix("/s"))
    return {UNITS[key]: float(value) for key, value in amounts.items()}


def _label(value: Any) -> Any:
    """An axis value as JSON can hold it."""
    if value is None or isinstance(value, bool) or type(value) is str:
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    return str(getattr(value, "__name__", value))
