"""One point of a sweep."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from truelap.backends import devices
from truelap.core.checks import require_plain_callable
from truelap.core.errors import first_line
from truelap.core.estimate import Estimate
from truelap.core.log import log
from truelap.features.comparison import api as compare
from truelap.features.comparison.api import Callables, Rules
from truelap.features.comparison.contest import fewest_rounds
from truelap.features.sweeps.result import Point
from truelap.features.timing import api as bench
from truelap.features.timing.options import Options
from truelap.features.timing.result import Timing
from truelap.introspect.inputs import NamedInputs
from truelap.measure.workload import Setup, Workload, random_state_kept
from truelap.results.findings import Finding
from truelap.results.verdicts import Speed


@dataclass(frozen=True)
class Timeable:
    """What there is to time at one point."""

    code: Callable[..., object] | Callables
    setup: Setup | None = None
    inputs: NamedInputs | None = None


@dataclass(frozen=True)
class Design:
    make: Callable[[dict[str, Any]], Timeable]
    axes: Mapping[str, list[Any]]
    options: Options
    rules: Rules
    amounts: Mapping[str, Callable[[dict[str, Any]], float]] = field(default_factory=dict)
    """Functions from a point to a call's "flops", "nbytes" or "items", where given."""

    @property
    def clock(self) -> str:
        """The one clock of the whole sweep, so that its points can be compared."""
        return self.rules.clock or "wall"


@dataclass
class PointMeasurement:
    """Measures one point. It keeps nothing from `make`, so the next point has all the memory."""

    design: Design
    blank: Point  # a row with only the point's `params` filled in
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

    def _working(self, candidates: Callables, made: Timeable) -> Iterator[tuple[str, Any]]:
        """The candidates that survive one call, so that one's failure does not stop the others."""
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
        log(f"the point {self.blank.name} failed", error)
        return replace(self.blank, candidate=name, error=first_line(error))

    def _bench(self, name: str | None, fn: Callable[..., object], made: Timeable) -> None:
        timing = bench.run(Workload(fn, (), made.setup), self.design.options, inputs=made.inputs)
        if (time := getattr(timing, self.design.clock)) is None:
            raise ValueError(f"there is no device time: {timing.methods['device']}")
        codes = tuple(finding.code for finding in timing.findings)
        row = self._row(name, time, timing)
        self.rows.append(replace(row, verdict=timing.verdict, codes=codes))
        self.findings, self.environment = timing.findings, timing.environment

    def _compare(self, candidates: Callables, made: Timeable) -> None:
        rules = replace(self.design.rules, clock=self.design.clock)
        result = compare.run(candidates, (), made.setup, self.design.options, rules, made.inputs)
        if result.clock != rules.clock:
            raise ValueError(f"there is no device time: {result.methods['clock']}")
        shown = {finding.code for finding in result.findings}
        for entry in result.candidates:
            row = self._row(entry.name, entry.time, entry.paired_timing())
            codes = [finding.code for finding in entry.timing.findings if finding.code in shown]
            codes += [f.code for f in result.findings if f.evidence.get("candidate") == entry.name]
            # Too few rounds give no interval, and so no evidence of a crossover.
            has_interval = len(entry.ratio.samples) >= fewest_rounds(len(candidates))
            ratio = entry.ratio if has_interval else None
            verdict = Speed.BASELINE if entry is result.candidates[0] else entry.verdict
            row = replace(row, ratio=ratio, verdict=verdict, replays=entry.replays)
            self.rows.append(replace(row, codes=tuple(dict.fromkeys(codes))))
        self.findings, self.environment = result.findings, result.environment

    def _row(self, name: str | None, time: Estimate, timing: Timing) -> Point:
        amounts = self.amounts or {"calls/s": 1.0}
        rates = {unit: amount / time.median for unit, amount in amounts.items() if time.median}
        row = Point(self.blank.params, name, time, timing.wall, timing.device, rates)
        return replace(row, hardware=timing.hardware, host_pace=timing.host_pace)
