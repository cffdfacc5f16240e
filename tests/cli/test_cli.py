import argparse
import contextlib
import io
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truelap
from tests.helpers import DATA, codes, start_truelap
from truelap.cli import main
from truelap.cli.values import count, counts, quantity, seconds, share, tolerance
from truelap.features.doctor import api as doctor
from truelap.features.optimization import demo_search
from truelap.features.timing import demo_workloads
from truelap.introspect.statement import Program
from truelap.measure import host_clock

QUICK = ["time", "--budget", "20ms"]


def test_time_shows_and_saves_every_format(capsys, tmp_path):
    names = ["a b.json", "a.csv", "a.md", "a.html"]
    outputs = [word for name in names for word in ("-o", name)]
    assert main([*QUICK, "-s", "import time", "-s", "t = 0.002", "time.sleep(t)", *outputs]) == 0
    (timing,) = truelap.load("a b.json")
    assert timing.wall.median >= 0.002
    assert capsys.readouterr() == (f"{timing}\n", "")
    assert all("time.sleep(t)" in (tmp_path / name).read_text() for name in names)


@pytest.mark.parametrize(
    ("words", "mutated"),
    [
        (["x.sort()"], True),
        (["x = x + x[:1]"], True),
        (["n += 1"], True),
        (["y = sorted(x)"], False),
        (["(lambda out: out.sort())(out=x)"], False),
        (["x.sort()", "--before-each", "x = [2, 1]"], False),
    ],
)
def test_changed_variables_are_reported(words, mutated):
    assert main([*QUICK, "-s", "x = [2, 1]; n = 0", *words, "-o", "out.json"]) == 0
    assert ("input-mutated" in codes(truelap.load("out.json")[0])) == mutated


@pytest.mark.parametrize(
    ("statement", "value"),
    [
        ("x + 1", 3),
        ("  y = x\r\n  z = y * 5", 10),
        ("x: int = x + 1\nx", 3),
        ("import math; [math.floor(x) for _ in 'a']", [2]),
        ("def f(): return x\nx = 7\nf()", 7),
        ("for i in range(2): pass", None),
    ],
)
def test_statements_run_as_at_top_level_and_return_what_they_made(statement, value):
    program = Program("\ufefffrom os import *\nx = 2", None)
    fn = program.add(statement)
    program.run_setup()
    assert fn() == value


@given(st.text("x=1 ()\n:;'#\\"))
def test_any_statement_compiles_or_is_refused_clearly(text):
    try:
        assert callable(Program("", None).add(text))
    except ValueError as error:
        assert str(error).startswith("the statement is")  # noqa: PT017


def test_setup_imports_from_the_current_folder_and_keeps_its_source(tmp_path):
    (tmp_path / "my_kernels.py").write_text("ANSWER = 1")
    setup = "import inspect, my_kernels\ndef f(): return 42\nassert '42' in inspect.getsource(f)"
    assert main([*QUICK, "-s", setup, "my_kernels.ANSWER"]) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["time", "1 +"], "the statement is not valid Python"),
        (["time", "return 1"], "the statement is not valid Python"),
        (["time", "-s", "def", "1"], "the setup is not valid Python"),
        (["time", "(i for i in 'a')"], "returns a generator"),
        (["time", ""], "the statement is empty"),
        (["time", "x", "@", "x"], "one statement, in quotes"),
        (["time", "--budget", "-1", "1"], "budget must be"),
        (["time", "--device", "cuda:99", "1"], "no device 'cuda:99'"),
        (["time", "1 / 0", "-o", "nowhere/a.json"], "no folder"),
        (["time", "1 / 0", "-o", "a.txt"], "must end in .json"),
        (["report", "absent.json"], "no saved results at absent.json"),
        (["report", __file__], "not JSON"),
    ],
)
def test_wrong_usage_exits_2_with_a_short_message(capsys, words, message):
    assert main(words) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n") <= 4, message in " ".join(err.split())) == ("", True, True)


@pytest.mark.parametrize(
    "words", [["1 / 0"], ["-s", "1 / 0", "1"], ["--before-each", "1 / 0", "1"]]
)
def test_failing_code_exits_1_with_its_own_traceback(capsys, words):
    assert main(["time", *words]) == 1
    err = capsys.readouterr().err
    assert "    1 / 0\n" in err
    assert "ZeroDivisionError" in err
    assert err.count("File ") == 1


def test_code_that_exits_is_a_failure():
    assert main(["time", "raise SystemExit(0)"]) == 1


def test_ctrl_c_exits_130():
    statement = "print(flush=True)\nfor _ in range(600): time.sleep(0.1)"
    with start_truelap("time", "-s", "import time", statement) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(50), process.stderr.read()) == (130, "truelap: interrupted\n")


def test_results_are_saved_where_asked_whatever_befalls_the_screen(tmp_path):
    (tmp_path / "inner").mkdir()
    words = [*QUICK, "-s", "import os; os.chdir('inner')", "pass", "-o", "out.json"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "truelap", *words], stdout=full, stderr=subprocess.PIPE
        )
    assert done.stderr == b"truelap: cannot show the report: No space left on device\n"
    assert (done.returncode, len(truelap.load("out.json"))) == (2, 1)


def test_report_merges(capsys):
    files = [str(DATA / "v1-bench.json"), str(DATA / "v1-doctor.json")]
    assert main(["report", *files, "-o", "all.json"]) == 0
    assert truelap.load("all.json") == [r for file in files for r in truelap.load(file)]
    assert "Healthy" in capsys.readouterr().out


def test_an_ascii_console(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["report", str(DATA / "v1-bench.json")]) == 0
    assert b" us  ####" in sys.stdout.buffer.getvalue()


def test_progress_is_drawn_between_passes_and_then_cleared(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(sys, "stdout", Terminal())
    statement = "n = sys.stderr.tell(); time.sleep(0.002); assert sys.stderr.tell() == n"
    assert main([*QUICK, "-s", "import sys, time", statement, "--name", "[red]x"]) == 0
    assert "\rwarming up" in sys.stderr.getvalue()
    assert sys.stderr.getvalue().endswith(" \r")
    assert "[red]x" in sys.stdout.getvalue()


@pytest.mark.parametrize("with_torch", [True, False])
@pytest.mark.slow
def test_demo(monkeypatch, with_torch):
    monkeypatch.setattr(demo_workloads, "find_spec", lambda _: with_torch)
    monkeypatch.setitem(demo_search._BUDGET, "cpu", 4)
    assert main(["demo", "-o", "demo.json"]) == 0
    assert ["NumPy" not in r.name for r in truelap.load("demo.json")] == [with_torch] * (
        3 + 2 * with_torch
    )


@pytest.mark.parametrize(("stretch", "exit_code"), [(1, 0), (2, 1)])
@pytest.mark.slow
def test_doctor_exits_1_on_a_wrong_reading(cpu, monkeypatch, stretch, exit_code):
    monkeypatch.setattr(doctor.driver, "start", lambda: 0)
    monkeypatch.setattr(host_clock, "_LARGEST_BATCH", 1)  # an empty function takes no virtual time
    monkeypatch.setattr(doctor, "_busy_wait", lambda seconds: cpu.work(stretch * seconds))
    assert main(["doctor", "-o", "doctor.json"]) == exit_code
    assert truelap.load("doctor.json")[0].ok == (exit_code == 0)


@given(st.floats(0, 1e6), st.sampled_from([("", 1), ("s", 1), (" MS", 1e-3), ("µs", 1e-6)]))
def test_durations_as_people_type_them(value, unit):
    assert seconds(f"{value}{unit[0]}") == value * unit[1]


def test_other_values_as_people_type_them():
    assert [seconds(text) for text in ("2 seconds", "1.5min", "1h", ".5")] == [2, 90, 3600, 0.5]
    assert [count(text) for text in ("1,000", "1_000", " 7 ")] == [1000, 1000, 7]
    assert [tolerance(text) for text in ("1e-3", "0.1%", "2")] == [1e-3, 1e-3, 2]
    assert counts("1,2,4") == counts("1, 2, 4") == counts("[1 2 4]") == [1, 2, 4]


@given(st.sampled_from([count, counts, tolerance, share]), st.text("0123456789,._ %e-²"))
def test_any_value_parses_or_is_refused(parse, text):
    with contextlib.suppress(argparse.ArgumentTypeError):
        assert isinstance(parse(text), (int, float, list))


@pytest.mark.parametrize("text", ["", "fast", "1,5s", "nan", "2 days"])
def test_what_is_not_a_duration(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as"):
        seconds(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [("2e9", 2e9), ("1.5G", 1.5e9), (" 64 MiB", 64 << 20), ("3kb", 3e3), ("2TFLOP", 2e12)],
)
def test_amounts_as_people_type_them(text, value):
    assert quantity(text) == value


@given(st.text("0123456789.e-+ kKMiBflopx\u212a"))
def test_any_amount_parses_or_is_refused(text):
    try:
        assert isinstance(quantity(text), float)
    except argparse.ArgumentTypeError as error:
        assert "is not an amount" in str(error)  # noqa: PT017


@pytest.mark.parametrize(("flags", "counted"), [([], True), (["--no-explain"], False)])
def test_time_explains_unless_told_not_to(flags, counted, capsys):
    assert main([*QUICK, "-s", "import torch; x = torch.ones(10, 10)", "x @ x", *flags]) == 0
    assert ("2 kFLOP" in capsys.readouterr().out) == counted


@pytest.mark.slow
def test_time_with_the_further_passes():
    words = ["--threads", "2", "--sustain", "20ms", "--nbytes", "1k", "-o", "t.json", "-o", "t.csv"]
    assert main([*QUICK, "pass", *words]) == 0
    (timing,) = truelap.load("t.json")
    assert (timing.threaded.count, timing.roofline.memory.amount) == (2, 1000)
    assert timing.sustained.time.median > 0


def test_methods(capsys):
    assert main([*QUICK, "pass", "--methods", "-o", "m.json", "-o", "m.csv"]) == 0
    assert capsys.readouterr().out == f"{truelap.load('m.json')[0]}\n"
    assert main([*QUICK, "pass", "--methods", "--cache", "cold"]) == 2
    assert "cannot be combined with --cache cold" in capsys.readouterr().err


@pytest.mark.slow
def test_cold(capsys):
    words = ["cold", "x.pop()", "--before-each", "x = [1]", "--calls", "2"]
    assert main([*words, "-o", "c.json", "-o", "c.csv"]) == 0
    assert capsys.readouterr().out == f"{truelap.load('c.json')[0]}\n"
    assert (main(["cold", "1 / 0"]), main(["cold", "1 +"])) == (1, 2)
    assert (
        "ZeroDivisionError: division by zero\ntruelap: the code failed" in capsys.readouterr().err
    )


@pytest.mark.parametrize("command", [QUICK, ["cold"]])
def test_what_the_setup_defines_can_be_pickled(command):
    assert main([*command, "-s", "import pickle\ndef f(): pass", "pickle.dumps(f)"]) == 0
