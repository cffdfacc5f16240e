"""The package as a whole: its layers, its import, its docs and its installs."""

import ast
import re
import shutil
import subprocess
import sys

import pytest

import truelap
from tests.helpers import ROOT, run_python, run_truelap
from truelap.system.environment import cpu_name

SOURCE = ROOT / "src" / "truelap"
LAYERS = [
    *("_version", "stats", "results", "system", "backends", "measure", "watching", "data"),
    *("analysis", "report", "experiments", "cli"),
]


def test_imports_point_down():
    upward = set()
    for file in SOURCE.glob("*/**/*.py"):
        own = file.relative_to(SOURCE).parts[0]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("truelap."):
                other = node.module.split(".")[1]
                if LAYERS.index(other) > LAYERS.index(own):
                    upward.add((file.relative_to(SOURCE).as_posix(), other))
    # A result's own save() and str() reach for the report when they are called.
    assert upward == {("results/base.py", "report"), ("results/sweep.py", "report")}


def test_nothing_heavy_is_imported_even_by_measuring():
    run_python("""
        import sys, truelap
        str(truelap.bench(int, budget=0.01))
        assert not {"torch", "numpy", "rich", "matplotlib", "pynvml", "psutil"} & set(sys.modules)
    """)


def test_public_names():
    assert all(getattr(truelap, name).__name__ == name for name in truelap.__all__)
    assert not hasattr(truelap, "benchmark")


def test_every_finding_is_documented():
    source = "".join(file.read_text() for file in SOURCE.glob("analysis/*.py"))
    raised = re.findall(r'Finding\(\s*"([\w-]+)"', source)
    documented = re.findall(r"^## `([\w-]+)`", (ROOT / "docs/findings.md").read_text(), re.M)
    assert sorted(raised) == sorted(documented)


@pytest.mark.parametrize(
    "page",
    [
        "README",
        *(f"docs/{name}" for name in ["bench", "explain", "cold", "compare", "verify", "sweep"]),
        "docs/training",
        "docs/loading",
    ],
)
def test_python_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.S)
    assert cpu_name() in (printed := run_python("\n".join(blocks))) or "NVIDIA" in printed


@pytest.mark.parametrize(
    ("example", "shows"),
    [
        ("first_matmul", "remainder"),
        ("alexnet_or_shufflenet", "1.43 GFLOP"),
        ("ways_of_timing", "fixed cost"),
    ],
)
def test_examples_run(example, shows, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    assert shows in run_python(f"import {example}")


def test_the_training_example_names_its_slow_stage():
    status, _, report = run_truelap(
        "run", "--steps", 12, ROOT / "examples/jpeg_training.py", "--plain"
    )
    assert (status, "Blur" in report, "decoding" in report) == (0, True, True)


def test_the_reduction_example_is_as_exact_as_float32(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_python("""
        import runpy
        runpy.run_module("examples.verify_reduction", run_name="__main__")
    """)
    errors = [float(error) for error in re.findall(r"^  cpu +(\S+)", printed, re.M)]
    assert [1e-8 < error < 1e-6 for error in errors] == [True, True]
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_without_pytorch(source, tmp_path):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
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
    assert "stack is sampled" in " ".join(run("env/bin/truelap", "cold", "1").split())
    installed = {file.name for file in tmp_path.glob("env/lib/*/site-packages/truelap/*/cuda/*")}
    assert {"_buffers.abi3.so", "buffers.c", "kernels.ptx"} <= installed
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))
