"""The `bench` fixture. Every pytest run loads this file, so it imports truelap only on use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from truelap.cli.pytest_run import PytestSession
    from truelap.features.timing.result import Timing

_SESSION = pytest.StashKey["PytestSession"]()
_OPTIONS = ("truelap_save", "truelap_baseline", "truelap_fail_above")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("truelap").addoption
    add("--truelap-save", metavar="FILE", action="append", help="save the results; may repeat")
    purpose = "fail on a regression against the results in this file, folder or pattern; may repeat"
    add("--truelap-baseline", metavar="FILE", action="append", help=purpose)
    add("--truelap-fail-above", metavar="SHARE", help="fail above this slowdown (default: 5%%)")


def pytest_configure(config: pytest.Config) -> None:
    if getattr(config.option, "dist", "no") != "no":
        config.pluginmanager.register(_XdistListener(config))
    if any(map(config.getoption, _OPTIONS)):
        _session(config)


@pytest.fixture
def bench(request: pytest.FixtureRequest) -> Callable[..., "Timing"]:
    """`bench(fn, *args, **options)`: truelap.bench, with its result named after the test."""
    return _session(request.config).bench_for(request.node)


def _session(config: pytest.Config) -> "PytestSession":
    if _SESSION not in config.stash:
        from truelap.cli.pytest_run import PytestSession

        config.stash[_SESSION] = PytestSession(config)
        config.pluginmanager.register(config.stash[_SESSION])
    return config.stash[_SESSION]


class _XdistListener:
    """Starts the session in xdist's controller, which runs no test and so never uses `bench`."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "truelap") and _SESSION not in self._config.stash:
            _session(self._config).collect(report)
