import os
import subprocess
import sys
from pathlib import Path

import pytest

import truelap

pytestmark = pytest.mark.slow

TESTS = """
import os, time, pytest

@pytest.mark.parametrize("n", [1, 2])
def test_nap(bench, n):
    assert bench(time.sleep, n * float(os.environ["NAP"]), budget=0.2).wall.median > 0

def test_several(bench):
    for name in (None, None, "third"):
        bench(time.sleep, 0.002, name=name, budget=0.02)

@pytest.mark.xfail
def test_wrong(bench):
    assert bench(int, budget=0) is None
"""
NAMES = ["nap[1]", "nap[2]", "several", "several #2", "several third"]


def run(*words, nap=0.002, tests=TESTS):
    Path("test_it.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "truelap.pytest_plugin", *words]
    variables = {**os.environ, "NAP": str(nap), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables.pop("PYTEST_ADDOPTS", None)  # options that are meant for the outer pytest
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "2"]], ids=["alone", "xdist"])
def test_summary_save_and_baseline(workers):
    status, shown = run(*workers, "--truelap-save", "base.json")
    assert status == 0, shown
    assert [t.name for t in truelap.load("base.json")] == [f"test_it.py::test_{n}" for n in NAMES]
    assert ("xdist's workers" in shown) == bool(workers)
    files = "--truelap-baseline", "base.json", "--truelap-save", "base.json"
    status, shown = run(*workers, *files, "-k", "nap", nap=0.04)
    assert ("2 regressed" in shown.splitlines()[-1], len(truelap.load("base.json"))) == (True, 5)
    assert (status, "Failed: 2 regressed, 3 missing" in shown) == (1, True), shown
    assert run(*workers, "-k", "nap")[1].count("test_nap[") == 2


def test_a_run_that_does_not_use_it_loads_and_shows_nothing():
    tests = """import sys
def test():
    assert {m[8:] for m in sys.modules if "truelap." in m} == {"_version", "pytest_plugin"}
"""
    status, shown = run(tests=tests)
    assert (status, "truelap" in shown) == (0, False)


def test_bad_files_are_refused_first_and_an_empty_run_overwrites_nothing():
    assert run("--truelap-save", "no/such.json")[0] == run("--truelap-baseline", "no.json")[0] == 4
    Path("kept.json").write_text("old")
    assert "nothing was saved" in run("--truelap-save", "kept.json", "-k", "wrong")[1]
    assert Path("kept.json").read_text() == "old"


def test_it_is_installed_as_a_plugin(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("truelap.pytest_plugin")


def test_code_that_replays_an_old_answer_fails_its_test():
    tests = """
import numpy as np, pytest

def replaying(key, stored):
    return lambda x: stored[key(x)] if key(x) in stored else stored.setdefault(key(x), x * 2)

@pytest.mark.parametrize("key", [id, len])
def test_replay(bench, key):
    bench(replaying(key, {}), np.random.rand(9), budget=0.02)

def test_honest(bench):
    x = np.random.rand(9)
    bench(np.ndarray.sort, x, budget=0.02)
    bench(np.zeros_like, x, budget=0.02)
    bench(lambda y, table=np.ones(99): table[: len(y)], x, budget=0.02)
    assert (np.diff(x) > 0).all()
"""
    status, shown = run(tests=tests)
    assert (status, "2 failed, 1 passed" in shown, "cached-result" in shown) == (1, True, True), (
        shown
    )
