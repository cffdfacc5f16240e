"""The commands that compare: `time` with several statements or -P, `verify` and `diff`."""

import argparse
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truelap
from truelap.cli import main
from truelap.cli.axis import axis
from truelap.cli.values import share

QUICK = ["time", "--budget", "20ms"]


def test_statements_share_their_inputs_and_differing_outputs_fail():
    words = [*QUICK, "-s", "x = [3, 1, 2]", "-o", "c.json", "sorted(x)[0]"]
    assert main([*words, "min(x)", "--name", "sort", "--name", "min"]) == 0
    assert list(truelap.load("c.json")[0]) == ["sort", "min"]
    assert (main([*words, "max(x)"]), main([*words, "max(x)", "--no-check"])) == (1, 0)


def test_a_statement_that_raises_is_named(capsys):
    assert main([*QUICK, "1", "1 / 0"]) == 1
    assert "ZeroDivisionError: candidate '1 / 0'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_runs_the_setup_at_each_point():
    words = ["-P", "n=0, 2", "-P", "kind=a", "-s", "x = [kind] * (4 // n)", "len(x)"]
    assert main([*QUICK, *words, "--items", "3*n", "--plot", "s.svg", "-o", "s.json"]) == 0
    failed, timed = truelap.load("s.json")[0].rows
    assert failed.error.startswith("ZeroDivisionError")
    assert timed.rates == {"items/s": pytest.approx(6 / timed.time.median)}
    assert Path("s.svg").exists()


def test_an_interrupted_sweep_is_saved():
    code = "if n == 2: raise KeyboardInterrupt"
    assert main([*QUICK, "-P", "n=1,2,3", code, "-o", "s.json"]) == 130
    assert len(truelap.load("s.json")[0].rows) == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["time", "1", "1"], "two candidates are named '1'"),
        (["time", "1", "2", "--name", "a"], "once for each"),
        (["time", "1", "--band", "2%"], "needs several statements"),
        (["time", "1", "-P", "n="], "is empty"),
        (["time", "1", "-P", "n=1", "-P", "n=2"], "given twice"),
        (["time", "1", "-P", "n=1"], "does not use the axis"),
        (["time", "n", "-P", "n=1", "--flops", "m"], "nor an expression"),
        (["time", "1", "--plot", "p.png"], "needs -P"),
        (["time", "1", "--processes", "0"], "--processes must be"),
        (["verify", "model.py"], "as in model.py:make"),
        (["verify", "model.py:make"], "no file model.py"),
        (["diff"], "give OLD and NEW"),
        (["diff", "a.json", "b.json"], "no saved results at a.json"),
    ],
)
def test_wrong_usage(words, cause, capsys):
    assert main(words) == 2
    assert cause in capsys.readouterr().err


def test_verify(capsys):
    Path("my model.py").write_text(
        "import numpy as np\n"
        "def make(): return np.exp, (np.ones(4, 'f4'),)\n"
        "def other(x): return x\n"
        "def wrong(): return np.exp\n",
        encoding="utf-8-sig",
    )
    words = ["verify", "--budget", "0", "--devices", "cpu"]
    assert main([*words, "my model.py:make", "--plot", "v.png", "-o", "v.csv"]) == 0
    assert main([*words, "my model.py:make", "--reference", "other"]) == 1
    assert [main([*words, f"my model.py:{name}"]) for name in ("wrong", "absent")] == [2, 2]
    assert "must return (fn, args)" in capsys.readouterr().err


@pytest.mark.slow
def test_the_gate_from_processes_to_exports(capsys):
    def save(delay, *words):
        code = ["-s", "import time", f"time.sleep({delay})", "--name", "nap"]
        assert main(["time", "--budget", "0.3", *code, *words]) == 0

    Path("old").mkdir()
    save(0.002, "--processes", "2", "-o", "old/a.json", "--github", "g.json", "--bencher", "b.json")
    save(0.002, "-o", "old/b.json")
    save(0.05, "-o", "new.json")
    assert "Across 2 processes" in capsys.readouterr().out
    assert main(["diff", "old", "new.json", "-o", "d.json", "-o", "d.md", "-o", "d.csv"]) == 1
    (row,) = truelap.load("d.json")[0].rows
    assert (row.status, row.old_processes, row.new_processes) == ("regressed", 3, 1)
    assert main(["diff", "--old", "new.json", "--new", "old/a.json", "old/b.json"]) == 0
    assert main(["diff", "old/*.json", "new.json", "--fail-above", "10000%"]) == 0
    assert main(["report", "d.json"]) == 0
    assert main(["report", "old/a.json", "old/b.json", "-o", "old.md"]) == 0
    assert Path("old.md").read_text().startswith("**Across 3 processes**")

    (entry,) = json.loads(Path("g.json").read_text())
    assert (entry["name"], entry["unit"]) == ("nap", "ns")
    latency = json.loads(Path("b.json").read_text())["nap"]["latency"]
    assert 2e6 <= latency["lower_value"] <= latency["value"] == entry["value"]


@pytest.mark.parametrize(
    ("code", "shows"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import os; os.abort()", "crashed"),
        ("while 1: pass", "not finished"),
    ],
)
@pytest.mark.slow
def test_a_process_that_fails(code, shows, capfd):
    limit = "2s" if "while" in code else "60s"
    assert main([*QUICK, code, "--processes", "2", "--timeout", limit]) == 1
    assert shows in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("n=1,2,4", [1, 2, 4]),
        (" n = 1, 2.5, ", [1, 2.5]),
        ("n=float16,'a,b',True", ["float16", "a,b", True]),
        ("n=(1, 2),(3,4)", [(1, 2), (3, 4)]),
    ],
)
def test_axes_as_people_type_them(text, values):
    assert axis(text) == ("n", values)


def test_shares():
    assert [share(text) for text in ("5%", " 5 % ", "0.05")] == [0.05] * 3
    with pytest.raises(argparse.ArgumentTypeError, match="such as 5%"):
        share("5")


@given(st.text("n=1,.()[]{}'\" %-e"))
def test_any_axis_or_share_parses_or_is_refused(text):
    with suppress(argparse.ArgumentTypeError):
        assert axis(f"n={text}")[0] == "n"
    with suppress(argparse.ArgumentTypeError):
        assert share(text) >= 0


@pytest.mark.parametrize("broken", [["-s", "assert n < 2", "n", "+n"], ["n", "n * n"]])
def test_a_point_that_breaks_fails_the_gate(broken, capsys):
    words = [*QUICK, "-P", "n=1,2", "--name", "a", "--name", "b"]
    main([*words, "n", "+n", "-o", "old.json"])
    main([*words, *broken, "-o", "new.json"])
    assert main(["diff", "old.json", "new.json", "--fail-above", "10000%"]) == 1
    assert "newly broken" in capsys.readouterr().out
    assert main(["diff", "old.json", "old.json", "--clock", "device"]) == 2


def test_results_are_not_overwritten_by_a_diff_or_an_export():
    assert main([*QUICK, "1", "-o", "a.json", "--github", "./a.json"]) == 2
    assert main([*QUICK, "1", "-o", "a.json"]) == 0
    assert main(["diff", "a.json", "a.json", "-o", "a.json"]) == 2
    assert main(["report", "a.json", "--bencher", "a.json"]) == 2
    assert main(["report", "a.json", "-o", "a.json"]) == 0
    assert truelap.load("a.json")[0].kind == "bench"


def test_an_export_named_by_the_shells_pattern_does_not_replace_a_result(capsys):
    assert main([*QUICK, "1", "-o", "a.json", "-o", "b.json"]) == 0
    saved = Path("a.json").read_bytes()
    assert main(["report", "--github", "a.json", "b.json"]) == 2
    assert "a.json holds saved results" in capsys.readouterr().err
    assert Path("a.json").read_bytes() == saved
    assert [main(["report", "--github", "g.json", "b.json"]) for _ in range(2)] == [0, 0]


def test_merging_a_folder_into_itself_adds_only_what_is_new():
    counts = []
    for name in "abb":
        if not Path(f"{name}.json").exists():
            assert main([*QUICK, "1", "-o", f"{name}.json"]) == 0
        assert main(["report", ".", "-o", "all.json"]) == 0
        counts.append(len(truelap.load("all.json")))
    assert counts == [1, 2, 2]
