"""The `bench` fixture. Every pytest run loads this file, so the rest loads only on use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from truelap.cli.pytest_run import PytestSession
    from truelap.features.timing.result import Timing

_RUN = pytest.StashKey["PytestSession"]()
_OPTIONS = ("truelap_save", "truelap_baseline", "truelap_fail_above")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("truelap").addoption
    add("--truelap-save", metavar="FILE", action="append", help="save the results; may repeat")
    add(
        "--truelap-baseline",
        metavar="FILE",
        action="append",
        help="fail on a regression against this file, folder or pattern; may repeat",
    )
    add("--truelap-fail-above", metavar="SHARE", help="the slowdown that fails (default: 5%%)")


def pytest_configure(config: pytest.Config) -> None:
    # xdist's controller runs no test, so it would not learn of the fixture's use otherwise.
    if getattr(config.option, "dist", "no") != "no":
        config.pluginmanager.register(_Listener(config))
    if any(map(config.getoption, _OPTIONS)):
        _run(config)


@pytest.fixture
def bench(request: pytest.FixtureRequest) -> Callable[..., "Timing"]:
    """`bench(fn, *args, **options)`: truelap.bench, with its result named after the test."""
    return _run(request.config).bench_for(request.node)


def _run(config: pytest.Config) -> "PytestSession":
    if _RUN not in config.stash:
        from truelap.cli.pytest_run import PytestSession

        config.stash[_RUN] = PytestSession(config)
        config.pluginmanager.register(config.stash[_RUN])
    return config.stash[_RUN]


class _Listener:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "truelap") and _RUN not in self._config.stash:
            _run(self._config).collect(report)
