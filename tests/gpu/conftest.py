import os

import pytest

from tests.helpers import run_python

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Asked in another process, so that collecting these tests does not start CUDA in this one.
GPUS = int(
    run_python("import torch; print(torch.cuda.device_count() if torch.version.cuda else 0)")
)
collect_ignore_glob = [] if GPUS else ["test_*.py"]


def pytest_runtest_setup():
    if not GPUS:  # a file that is named on the command line is collected all the same
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def spin():
    from benchmarks.workloads import spinner

    return spinner()


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def no_cupti(monkeypatch):
    monkeypatch.setenv("TRUELAP_NO_CUPTI", "1")
