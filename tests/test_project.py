"""The package as a whole: its layers, its import and its installs."""

import runpy
import shutil
import subprocess
import sys

import pytest

import truelap
from tests.helpers import DATA, ROOT, run_python

pytestmark = pytest.mark.slow

SOURCE = ROOT / "src" / "truelap"


def test_nothing_heavy_is_imported_even_by_measuring():
    run_python("""
        import sys, truelap
        str(truelap.bench(int, budget=0.01))
        heavy = {"torch", "numpy", "rich", "jinja2", "matplotlib", "pynvml", "psutil"}
        assert not heavy & set(sys.modules)
    """)


def test_public_names():
    assert all(getattr(truelap, name).__name__ == name for name in truelap.__all__)
    assert not hasattr(truelap, "benchmark")


def test_free_threaded_python_is_refused_before_the_build(monkeypatch):
    monkeypatch.setattr("sysconfig.get_config_var", {"Py_GIL_DISABLED": 1}.get)
    with pytest.raises(SystemExit, match="does not support free-threaded Python"):
        runpy.run_path(str(ROOT / "setup.py"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_without_pytorch(source, tmp_path):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "copy"]):
            run("git", *words, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "env")
    # One of the two shows that the dependencies install, which takes most of the time.
    others = ["--no-deps", "psutil"] * (source == "git")
    run("env/bin/pip", "install", "--no-compile", requirement, *others)
    shutil.rmtree(copy)

    assert "CPU: a call takes" in run("env/bin/truelap", "time", "sum(range(100))")
    if source == "wheel":
        run("env/bin/truelap", "report", DATA / "v1-cold.json", "-o", "cold.html")
        assert ".verdict {" in (tmp_path / "cold.html").read_text()
    assert "stack is sampled" in " ".join(run("env/bin/truelap", "cold", "1").split())
    installed = {file.name for file in tmp_path.glob("env/lib/*/site-packages/truelap/**/*")}
    assert {"_buffers.abi3.so", "buffers.c", "kernels.ptx"} <= installed
    assert {"_quiet.abi3.so", "quiet.c"} <= installed
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
