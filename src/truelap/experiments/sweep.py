"""`sweep`: one or several candidates over every combination of some axes."""

import gc
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from numbers import Integral, Real
from typing import Any

from truelap.analysis.crossovers import crossovers
from truelap.backends import cupy, devices, torch
from truelap.experiments import bench, compare
from truelap.experiments.compare import Callables, Rules
from truelap.experiments.options import Options, require_amount
from truelap.measure.callables import name_of, require_plain_callable
from truelap.measure.inputs import NamedInputs
from truelap.measure.job import Setup
from truelap.measure.passes import Progress, silent
from truelap.measure.randomness import random_state_kept
from truelap.results.base import Estimate, Finding
from truelap.results.sweep import Point, Sweep
from truelap.results.timing import Timing
from truelap.results.units import first_line

UNITS = {"flops": "FLOP/s", "nbytes": "B/s", "items": "items/s"}
_OPTIONS = ("name", "device", "cache", "warmup", "budget")
_RULES = ("band", "check", "clock", "tolerance")


@dataclass(frozen=True)
class Made:
    """What there is to time at one point."""

    code: Callable[..., object] | Callables
    setup: Setup | None = None
    inputs: NamedInputs | None = None


@dataclass(frozen=True)
class Design:
    make: Callable[[dict[str, Any]], Made]
    axes: Mapping[str, list[Any]]
    options: Options
    rules: Rules
    amounts: Mapping[str, Callable[[dict[str, Any]], float]] = field(default_factory=dict)
    """For each key of UNITS that was given, a call's amount at a point."""

    @property
    def clock(self) -> str:
        """One for the whole sweep, so that its points can be compared."""
        return self.rules.clock or "wall"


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
    return run(Design(lambda point: Made(make(**point)), series, options, rules, amounts))


def require_axes(axes: Mapping[str, list[Any]]) -> None:
    if not axes:
        raise ValueError("a sweep needs at least one axis, such as n=[256, 1024]")
    for name, values in axes.items():
        labels = [repr(_label(value)) for value in values]
        if not values:
            raise ValueError(f"the axis {name!r} is empty")
        if twice := [label for i, label in enumerate(labels) if label in labels[:i]]:
            raise ValueError(f"the axis {name!r} has {twice[0]} twice")


def run(design: Design, progress: Progress = silent) -> Sweep:
    devices.resolve(design.options.device)
    points = [dict(zip(design.axes, p, strict=True)) for p in product(*design.axes.values())]
    amounts = [_amounts_at(design, point) for point in points]  # a mistake in them shows at once
    rows: list[Point] = []
    findings: dict[str, Finding] = {}
    environment: dict[str, Any] = {}
    interrupted = False
    try:
        for number, (point, amount) in enumerate(zip(points, amounts, strict=True), 1):
            blank = Point({axis: _label(value) for axis, value in point.items()}, None)
            progress(f"point {number} of {len(points)}: {blank.name}")
            outcome = _Outcome(design, blank, amount)
            outcome.measure(point)
            rows += outcome.rows
            environment = outcome.environment or environment
            for finding in outcome.findings:
                first_seen = replace(finding, message=f"First at {blank.name}: {finding.message}")
                findings.setdefault(finding.code, first_seen)
            if any(row.error for row in outcome.rows):
                _free_memory()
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


@dataclass
class _Outcome:
    """Of one point. It keeps nothing that `make` made, so the next point has all the memory."""

    design: Design
    blank: Point
    amounts: dict[str, float]
    rows: list[Point] = field(default_factory=list)
    findings: tuple[Finding, ...] = ()
    environment: dict[str, Any] = field(default_factory=dict)

    def measure(self, point: dict[str, Any]) -> None:
        names: list[str | None] = [None]
        try:
            with devices.made_current(devices.resolve(self.design.options.device)):
                made = self.design.make(point)
                if not isinstance(made.code, Mapping):
                    require_plain_callable(made.code, "what make returns")
                    return self._bench(None, made.code, made)
                candidates = compare.by_name(made.code)
                if not candidates:
                    raise ValueError("make returned no candidates")
                names = list(candidates)
                working = dict(self._working(candidates, made))
            if len(working) > 1:
                self._compare(working, made)
            elif working:
                self._bench(*working.popitem(), made)
        except Exception as error:
            done = {row.candidate for row in self.rows}
            self.rows += [self._failed(name, error) for name in names if name not in done]
        self.rows.sort(key=lambda row: names.index(row.candidate))
        return None

    def _working(self, candidates: Callables, made: Made) -> Iterator[tuple[str, Any]]:
        """One that fails, as a naive version does when memory runs out, must not stop the rest."""
        for name, fn in candidates.items():
            try:
                with random_state_kept():
                    if made.setup:
                        made.setup()
                    fn()
            except Exception as error:
                self.rows.append(self._failed(name, error))
            else:
                yield name, fn

    def _failed(self, name: str | None, error: Exception) -> Point:
        return replace(self.blank, candidate=name, error=first_line(error))

    def _bench(self, name: str | None, fn: Callable[..., object], made: Made) -> None:
        timing = bench.run(fn, (), made.setup, self.design.options, inputs=made.inputs)
        if (time := getattr(timing, self.design.clock)) is None:
            raise ValueError(f"there is no device time: {timing.methods['device']}")
        codes = tuple(finding.code for finding in timing.findings)
        self.rows.append(
            replace(self._row(name, time, timing), verdict=timing.verdict, codes=codes)
        )
        self.findings, self.environment = timing.findings, timing.environment

    def _compare(self, candidates: Callables, made: Made) -> None:
        rules = replace(self.design.rules, clock=self.design.clock)
        result = compare.run(
            candidates, (), made.setup, self.design.options, rules, silent, made.inputs
        )
        if result.clock != rules.clock:
            raise ValueError(f"there is no device time: {result.methods['clock']}")
        shown = {finding.code for finding in result.findings}
        for entry in result.candidates:
            paired = {c: entry.clocks[c].time for c in ("wall", "device") if c in entry.clocks}
            row = self._row(entry.name, entry.time, replace(entry.timing, **paired))  # type: ignore[arg-type]
            codes = [finding.code for finding in entry.timing.findings if finding.code in shown]
            codes += ["outputs-differ"] * entry.outputs_differ
            # Too few rounds give no interval, and so no evidence of a crossover.
            ratio = None if "needs" in result.methods["stop"] else entry.ratio
            verdict = "baseline" if entry is result.candidates[0] else entry.verdict
            self.rows.append(replace(row, ratio=ratio, verdict=verdict, codes=tuple(codes)))
        self.findings, self.environment = result.findings, result.environment

    def _row(self, name: str | None, time: Estimate, timing: Timing) -> Point:
        amounts = self.amounts or {"calls/s": 1.0}
        rates = {unit: amount / time.median for unit, amount in amounts.items() if time.median}
        clocks = time, timing.wall, timing.device
        return Point(self.blank.params, name, *clocks, rates, hardware=timing.hardware)


def _free_memory() -> None:
    gc.collect()
    torch.release_pool()
    cupy.release_pool()


def _is_series(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes))


def _parameters(fn: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return {}


def _amount(given: Any) -> Callable[[dict[str, Any]], float]:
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
