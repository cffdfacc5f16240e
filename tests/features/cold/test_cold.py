import os
import subprocess
import sys
import time

import psutil
import pytest
from pytest import approx

import truelap

pytestmark = pytest.mark.slow

ONCE = "import time; first = [True]"
LEAVES_A_PROCESS = """
import os, subprocess, sys
command = [sys.executable, "-c", "import time; time.sleep(600)"]
other = subprocess.Popen(command, start_new_session={apart})
open({path!r}, "w").write(f"{{os.getpid()}} {{other.pid}}")
"""


def all_ended(path):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids, deadline = [int(pid) for pid in path.read_text().split()], time.monotonic() + 10
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return len(pids) == 2 and not any(map(alive, pids))


def test_a_slow_import_is_found_where_it_happens(tmp_path, monkeypatch):
    for name in ("early", "late"):
        (tmp_path / f"{name}.py").write_text("import time; time.sleep(0.3)")
    monkeypatch.syspath_prepend(tmp_path)
    cold = truelap.cold_start("import late; time.sleep(0.01)", "import early, time", calls=3)
    assert 0.29 < cold.causes["imports"] <= cold.first_call
    assert 0.29 < cold.setup.causes["imports"] <= cold.setup.time
    assert sum(cold.causes.values()) == approx(cold.first_call)
    assert 0.01 <= cold.steady < 0.1
    assert (len(cold.calls), cold.total > 0.6) == (3, True)
    cold.save(tmp_path / "cold.json")
    assert truelap.load(tmp_path / "cold.json") == [cold]


def test_time_without_evidence_stays_in_the_remainder():
    cold = truelap.cold_start("if first: first.pop(); time.sleep(0.3)", ONCE)
    assert cold.causes["remainder"] > 0.8 * cold.first_call > 0.2
    assert "is unexplained" in " ".join(str(cold).split())


def test_a_native_library_that_is_slow_to_load(tmp_path):
    (tmp_path / "slow.c").write_text("""
        #include <time.h>
        __attribute__((constructor)) static void load(void) {
            for (clock_t began = clock(); clock() - began < CLOCKS_PER_SEC / 3;) {}
        }""")
    subprocess.run(["cc", "-shared", "-fPIC", "slow.c", "-o", "slow.so"], cwd=tmp_path, check=True)
    cold = truelap.cold_start(f"ctypes.CDLL('{tmp_path}/slow.so')", "import ctypes")
    assert cold.causes["library loading"] > 0.7 * cold.first_call > 0.15


def test_jax_compiles_and_is_waited_for():
    setup = "import jax; f, x = jax.jit(lambda x: x @ x @ x), jax.numpy.ones((1000, 1000))"
    cold = truelap.cold_start("f(x)", setup, calls=1)
    assert cold.causes["compilation"] > 1e-3
    assert cold.steady > (1e-3 if not cold.environment["gpus"] else 0)


def test_torch_compile_is_compilation():
    setup = "import torch; f = torch.compile(lambda x: x.sin(), backend='aot_eager')"
    cold = truelap.cold_start("f(torch.ones(8))", setup)
    assert cold.causes["compilation"] + cold.causes["imports"] > 0.8 * cold.first_call


@pytest.mark.parametrize(
    ("caches", "found"), [("current", "old"), ("empty", ""), ("filled", "new old")]
)
def test_caches_are_chosen_apart_from_the_process_and_never_written(
    caches, found, tmp_path, monkeypatch
):
    cache, seen = tmp_path / "cache", tmp_path / "seen"
    cache.mkdir()
    (cache / "old").write_text("kept")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
    setup = f"""
        import os
        os.chdir(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        open({str(seen)!r}, "w").write(" ".join(sorted(os.listdir())))
        for name in ("old", "new"): open(name, "w").write("changed")
    """
    assert truelap.cold_start("pass", setup, caches=caches).caches == caches
    assert seen.read_text() == found
    assert [(file.name, file.read_text()) for file in cache.iterdir()] == [("old", "kept")]


@pytest.mark.parametrize(
    ("statement", "error", "shows"),
    [
        ("print('last words'); 1 / 0", RuntimeError, r"last words.*<statement>.*ZeroDivisionError"),
        ("import ctypes; ctypes.string_at(0)", RuntimeError, r"Segmentation fault.*<statement>"),
        ("os._exit(0)", RuntimeError, "exit code 0"),
        ("sys.exit(3)", RuntimeError, "SystemExit: 3"),
        ("input()", RuntimeError, "EOFError"),
        ("while True: pass", TimeoutError, r"after 2.00 s, in call 1.*<statement>"),
    ],
)
def test_a_child_that_fails_says_how_and_leaves_nothing(statement, error, shows, tmp_path):
    setup = LEAVES_A_PROCESS.format(apart=True, path=str(tmp_path / "pids"))
    with pytest.raises(error, match=f"(?s){shows}") as caught:
        truelap.cold_start(statement, setup, timeout=2 if error is TimeoutError else 60)
    assert "child.py" not in str(caught.value)
    assert all_ended(tmp_path / "pids")


def test_killing_the_parent_ends_the_child(tmp_path):
    pids = tmp_path / "pids"
    setup = LEAVES_A_PROCESS.format(apart=False, path=str(pids))
    code = f"import truelap; truelap.cold_start('other.wait()', {setup!r})"
    with subprocess.Popen(
        [sys.executable, "-c", code], env={**os.environ, "TMPDIR": str(tmp_path)}
    ) as parent:
        while parent.poll() is None and not (pids.exists() and pids.read_text()):
            time.sleep(0.05)
        parent.kill()
    assert all_ended(pids)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"stmt": int}, "source in a string"),
        ({"stmt": "x +"}, "not valid Python"),
        ({"stmt": " "}, "empty"),
        ({"stmt": "1", "caches": "cold"}, "current, empty, filled"),
        ({"stmt": "1", "calls": 0}, "calls must be"),
        ({"stmt": "1", "timeout": 0}, "more than zero"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        truelap.cold_start(**arguments)


def test_an_import_that_truelap_has_made_already_is_not_called_free():
    cold = truelap.cold_start("import json, wave, re", "import re")
    assert "imports json, which" in cold.findings[0].message
    assert "Incomplete: " in str(cold)


def test_an_old_tritons_cache_is_moved_and_a_new_ones_builds_are_seen(tmp_path, monkeypatch):
    cache = tmp_path / ".triton" / "cache"
    runtime = tmp_path / "triton" / "runtime"
    for folder in (cache, runtime):
        folder.mkdir(parents=True)
    for file in (cache / "old", runtime / "__init__.py", runtime.parent / "__init__.py"):
        file.touch()
    (runtime / "cache.py").write_text(f"def default_cache_dir(): return {str(cache)!r}")
    (runtime / "build.py").write_text("from time import sleep as compile_module_from_file")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    setup = """
        import os
        from triton.runtime import build, cache
        assert os.listdir(cache.default_cache_dir()) == ["old"]
        open(os.path.join(cache.default_cache_dir(), "new"), "w").close()
        pauses = [0.1]
    """
    cold = truelap.cold_start("pauses and build.compile_module_from_file(pauses.pop())", setup)
    assert os.listdir(cache) == ["old"]
    assert "compilation" in cold.calls[0].causes
