"""The base class of every result, and the view that each kind of result has to supply."""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, Generic, TypeVar

from truelap.core.estimate import Estimate
from truelap.render.blocks import Report
from truelap.render.perfetto import NamedTimeline
from truelap.render.spreadsheet import Record
from truelap.render.text import to_text
from truelap.results.findings import Finding

_R = TypeVar("_R", bound="Result")


@dataclass(frozen=True)
class Benchmark:
    """A named time from any kind of result, for the regression gate and for other tools."""

    name: str
    clocks: dict[str, Estimate]
    usual_clock: str  # compared by default: device time if the GPU is the limit, else wall time
    hardware: str
    cpu: str
    process: str | None  # identifies the process that measured it
    host_pace: float | None = None  # the time of a fixed Python loop, to show the host's speed
    broken: str | None = None  # why the time cannot be used: it failed, or its outputs were wrong
    repeated: bool = True  # False for what a process can do only once, such as a first call
    failure: str | None = None  # how the program failed after these times had been measured
    with_stalls: Estimate | None = None  # a run's mean step, which the gate takes for wall time


def nothing(result: object) -> tuple[()]:
    """Stands in for a part of a `View` that does not apply to a kind of result."""
    return ()


@dataclass(frozen=True)
class View(Generic[_R]):
    """How one kind of result is shown and exported: `VIEW` in the view.py beside its result.py."""

    report: Callable[[_R], Report]  # for text, Markdown, HTML and pictures
    records: Callable[[_R], Iterable[Record]]  # for CSV
    benchmarks: Callable[[_R], Iterable[Benchmark]]  # for the regression gate and the trackers
    timelines: Callable[[_R], Iterable[NamedTimeline]] = nothing  # for Perfetto
    # A result is not shown if its `part_of` key is another's `summary_of`, as a rank's is a job's.
    summary_of: Callable[[_R], Hashable] = nothing
    part_of: Callable[[_R], Hashable] = nothing

    def __post_init__(self) -> None:
        report, *others = vars(self).values()
        if report is nothing or not all(map(callable, [report, *others])):
            raise TypeError("a View needs a report, and a function or `nothing` for other parts")


@cache
def _view(module: str) -> View[Any]:
    view: View[Any] = import_module(f"{module.rpartition('.')[0]}.view").VIEW
    return view


def view_of(result: _R) -> View[_R]:
    return _view(type(result).__module__)


def report_of(result: "Result") -> Report:
    environment = result.environment
    packages = environment.get("packages")
    versions = dict(packages) if isinstance(packages, dict) else {}
    versions.update(Python=environment.get("python"), truelap=environment.get("truelap"))
    machine = [environment.get("cpu"), *(f"{name} {v}" for name, v in versions.items() if v)]
    when = result.created[:16].replace("T", " ")
    return replace(
        view_of(result).report(result),
        findings=[(each.code, each.message, each.remedy) for each in result.findings],
        ok=result.ok,
        footer=f"{when} UTC. {', '.join(map(str, filter(None, machine)))}",
    )


def _timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """What every result has. Printing one gives its report."""

    kind: ClassVar[str]
    name: str
    findings: tuple[Finding, ...] = ()
    environment: dict[str, Any] = field(default_factory=dict)
    created: str = field(default_factory=_timestamp)

    def __post_init__(self) -> None:
        view_of(self)  # so that a missing view, or a missing part of one, fails at once

    @property
    def ok(self) -> bool:
        """False if a check failed, such as the comparison of outputs."""
        return True

    def save(self, path: str | os.PathLike[str], *, format: str | None = None) -> None:
        """Write this result to a file, as `truelap.save` does."""
        from truelap.results.export import save

        save(self, path, format=format)

    def __repr__(self) -> str:
        return to_text(report_of(self))

    def _repr_html_(self) -> str:
        from truelap.render.html.page import html_fragment  # only now, as Jinja is slow to load

        return html_fragment(report_of(self))


@dataclass(frozen=True, kw_only=True, repr=False)
class Plottable(Result):
    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write this result's plots as a picture; the extension picks PNG or SVG."""
        from truelap.results.export import plot

        plot(self, path)
