"""One pytest run's benchmarks: collecting, showing, saving and gating them."""

import sys
from argparse import ArgumentTypeError
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from truelap.catalog import from_json
from truelap.cli import files, values
from truelap.cli.terminal import encodable
from truelap.core.estimate import median_text
from truelap.core.log import tolerating
from truelap.core.units import duration
from truelap.features.correctness.replay import replays_wrongly
from truelap.features.regression.analysis import diff
from truelap.features.regression.result import Change, Status
from truelap.features.timing.api import bench
from truelap.features.timing.result import Timing
from truelap.measure.workload import Workload, on_idle_devices
from truelap.render.blocks import Report, Row, Table
from truelap.render.text import to_text
from truelap.results import findings
from truelap.results.benchmarks import grouped
from truelap.results.export import save, to_json
from truelap.system.writing import destination

_UNDER_XDIST = (
    "! xdist's workers took turns to measure, but other tests ran beside them. For times to rely "
    "on, run without -n."
)


class PytestSession:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._is_worker = config, hasattr(config, "workerinput")
        self._unreported: list[Timing] = []
        self._timings: dict[str, Timing] = {}
        self._lines: list[str] = []
        self._regressed: list[Change] = []
        option = config.option
        try:
            self._outputs = [destination(path) for path in option.truelap_save or ()]
            # Read the baseline now, because --truelap-save may name the same file.
            self._baseline = files.results_in(option.truelap_baseline or ())
            grouped(self._baseline)  # which refuses duplicate names before any test runs
            self._fail_above = values.share(option.truelap_fail_above or "5%")
        except (OSError, ValueError, ArgumentTypeError) as error:
            raise pytest.UsageError(f"truelap: {error}") from None

    def bench_for(self, test: pytest.Item) -> Callable[..., Timing]:
        name_counts = Counter[str]()

        def timed(fn: Callable[..., object], /, *args: Any, **options: Any) -> Timing:
            label = options.pop("name", None)
            name = test.nodeid if label is None else f"{test.nodeid} {label}"
            name_counts[name] += 1
            name = name if name_counts[name] == 1 else f"{name} #{name_counts[name]}"
            with self._measuring_lock():
                self._unreported.append(bench(fn, *args, name=name, **options))
                _refuse_replay(self._unreported[-1], Workload(fn, args, options.get("setup")))
            return self._unreported[-1]

        return timed

    @contextmanager
    def _measuring_lock(self) -> Iterator[None]:
        """Let only one xdist worker measure at a time."""
        if not self._is_worker or sys.platform == "win32":
            yield
            return
        import fcntl

        # Each worker's temporary folder is inside the whole run's, which all workers share.
        with open(Path(self._config.option.basetemp).parent / "truelap.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        """Attach a passed test's results to its report, which xdist sends to the controller."""
        report = (yield).get_result()
        timings, self._unreported = self._unreported, []
        if timings and report.passed:
            report.truelap = to_json(timings)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "truelap"):
            self.collect(report)

    def collect(self, report: Any) -> None:
        found = from_json(report.truelap.encode())
        self._timings |= {each.name: each for each in found if isinstance(each, Timing)}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_worker:
            return
        timings = list(self._timings.values())
        if not timings:
            if self._outputs or self._baseline:
                self._lines.append("No benchmark ran, so nothing was saved or compared.")
            return
        distributed = self._config.pluginmanager.has_plugin("dsession")
        if distributed:
            timings.sort(key=lambda timing: timing.name)
        self._lines += [to_text(_medians(timings)), *([_UNDER_XDIST] if distributed else [])]
        try:
            self._gate_and_save(timings)
            status = pytest.ExitCode.TESTS_FAILED if self._regressed else pytest.ExitCode.OK
        except (OSError, ValueError) as error:
            self._lines.append(f"truelap: {error}")
            status = pytest.ExitCode.USAGE_ERROR
        session.exitstatus = session.exitstatus or status

    def _gate_and_save(self, timings: list[Timing]) -> None:
        baselines = {Path(file).expanduser().resolve() for file in self._baseline}
        for path in (path for path in self._outputs if path not in baselines):
            save(timings, path)
        if self._baseline:
            changes = diff(self._baseline, {"this run": timings}, self._fail_above)
            self._lines += ["", str(changes)]
            self._regressed = [row for row in changes.rows if row.status == Status.REGRESSED]
        for path in baselines.intersection(self._outputs):
            if self._regressed:  # keep the baseline, or a second run would pass
                self._lines.append(f"{path.name} is the baseline, so it was not replaced.")
            else:
                save(timings, path)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._regressed:  # for the run's last line, which would otherwise say only "passed"
            terminalreporter.stats["regressed"] = self._regressed
        if self._lines:
            terminalreporter.section("truelap")
            terminalreporter.write_line(encodable("\n".join(self._lines), sys.stdout))


def _refuse_replay(timing: Timing, workload: Workload) -> None:
    """Fail a test whose code gives an old answer for new values, and so was not really timed."""
    __tracebackhide__ = True
    sign = None
    if not timing.ranks:  # whose calls no rank may make alone
        with tolerating("the check for a replayed result"):
            sign = replays_wrongly(on_idle_devices(workload))
    if sign:
        finding = findings.cached_result(sign=sign)
        pytest.fail(f"{finding.code}: {finding.message} {finding.remedy}")


def _medians(timings: list[Timing]) -> Report:
    rows = []
    for timing in timings:
        cells = duration(timing.wall.median), median_text(timing.device), timing.verdict
        rows.append(Row(timing.name, cells, ", ".join(f"! {f.code}" for f in timing.findings)))
    hardware = ", ".join(dict.fromkeys(timing.hardware for timing in timings))
    return Report("medians", hardware, "", [Table("", rows, ["wall", "device", "verdict"])])
