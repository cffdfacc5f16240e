"""What people type by mistake, or in their own way, gets the right answer or a hint."""

from argparse import ArgumentTypeError
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truelap
from tests.helpers import run_truelap, words
from truelap.cli import main
from truelap.cli.axis import axis
from truelap.cli.values import counts, unicode_text

QUICK = ["time", "--budget", "20ms"]
C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
DEFINITIONS = """import functools, math
def f(): pass
class Model:
    def __call__(self): pass
    def forward(self): pass
    @classmethod
    def load(cls): pass
    @property
    def size(self): return 1
    @functools.cached_property
    def shape(self): return 1
model, x = Model(), [1]"""


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("1k,2K, 1.1k,1M,4Ki,1MiB,-2g", [1000, 2000, 1100, 10**6, 4096, 1 << 20, -2 * 10**9]),
        ("1e3,2.5e3,1E+2", [1000, 2500, 100]),
        ("1e-3,1000.0,1e30,1.2345k,0x1e3", [0.001, 1000.0, 1e30, 1234.5, 0x1E3]),
        ("1.2345678901234567e-3,1.001k", [1.2345678901234567e-3, 1001]),
        ("1e999", [float("inf")]),
        (" 1 2k  4, 8 ", [1, 2000, 4, 8]),
        ("64,128,1_000,0,0.001", [64, 128, 1000, 0, 0.001]),
        ("(1k, 2e3),None,'4k'", [(1000, 2000), None, "4k"]),
        ("'4k',\"1,000\",'1 2'", ["4k", "1,000", "1 2"]),
        ("720p,4k", ["720p", "4k"]),
        ("125m,7b", ["125m", "7b"]),
        ("leaky relu,v1k,001", ["leaky relu", "v1k", "001"]),
    ],
)
def test_the_values_of_an_axis_and_their_types(listed, values):
    assert repr(axis(f"n={listed}")[1]) == repr(values)


@given(
    st.lists(
        st.tuples(
            st.integers(1, 9999),
            st.sampled_from([("", 1), ("k", 1000), ("e3", 1000), ("Mi", 1 << 20), ("G", 10**9)]),
        ),
        min_size=1,
    ),
    st.sampled_from([",", ", ", " ", " , "]),
)
def test_any_list_of_sizes_is_read_as_whole_numbers(sizes, separator):
    listed = separator.join(f"{digits}{suffix}" for digits, (suffix, _) in sizes)
    assert repr(axis(f"n={listed}")[1]) == repr([digits * scale for digits, (_, scale) in sizes])


@given(st.lists(st.text("01,. ke()=é'\"\\")))
def test_quoted_values_stay_text(texts):
    assert axis(f"n={','.join(map(repr, texts))}")[1] == texts


@given(st.text("019,._ ekMiB+-()'é²"))
def test_any_axis_has_values_or_is_refused(listed):
    try:
        assert bool(axis(f"n={listed}")[1]) == bool(listed.strip(" ,"))
    except ArgumentTypeError as error:
        assert "not closed" in str(error) or "one number?" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("listed", "meant"),
    [("1,000", 1000), ("512,1,024", 1024), ("10 000", 10000), ("[1,000,000]", 10**6)],
)
@pytest.mark.parametrize("parse", [lambda listed: axis(f"n={listed}"), counts])
def test_a_thousands_separator_is_questioned(parse, listed, meant):
    with pytest.raises(ArgumentTypeError, match=rf"one number\? Write {meant},"):
        parse(listed)


def test_shorthand_reaches_the_code_as_a_size():
    assert main([*QUICK, "-P", "n=1k 2e3", "range(n)", "-o", "s.json"]) == 0
    rows = truelap.load("s.json")[0].rows
    assert [(row.name, row.error) for row in rows] == [("n=1000", None), ("n=2000", None)]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["f"], "write `f()` to call it"),
        (["f()", "model"], "write `model()`"),
        (["model.forward"], "write `model.forward()`"),
        (["Model.load"], "write `Model.load()`"),
        (["math.sqrt"], "write `math.sqrt()`"),
        (["x.sort"], "write `x.sort()`"),
        (["print"], "write `print()`"),
        (["--before-each", "f", "1"], "write `f()`"),
        (["--processes", "2", "f"], "write `f()`"),
        (["lambda: f()"], "give its body alone"),
        (["-P", "n=1,", "2,", "4", "n"], 'as in -P "n=1, 2, 4"'),
        (["'\udce9'"], "the statement has bytes that are not UTF-8"),
    ],
)
def test_code_that_would_time_the_wrong_thing_gets_a_hint(arguments, hint, capfd):
    assert main([*QUICK, "-s", DEFINITIONS, *arguments]) == 2
    assert hint in words(capfd.readouterr().err)


@pytest.mark.parametrize("command", [["cold"], [*QUICK, "-P", "n=1", "-s", "n"]])
@pytest.mark.slow
def test_a_bare_name_gets_the_hint_in_a_cold_start_and_a_sweep(command, capfd):
    assert main([*command, "-s", DEFINITIONS, "f"]) == 1
    assert "write `f()` to call it" in words(" ".join(capfd.readouterr()))


@pytest.mark.parametrize("code", ["_ = f", "x", "model.size", "model.shape", "model.size.real"])
def test_a_look_up_can_still_be_timed(code):
    assert main([*QUICK, "-s", DEFINITIONS, code]) == 0


@given(st.text())
def test_text_is_the_same_whether_or_not_the_locale_decoded_it(text):
    assert unicode_text(text.encode().decode("ascii", "surrogateescape")) == text
    assert unicode_text(text) == text


@pytest.mark.parametrize(
    "command",
    [
        ["time", "--budget", "20000µs", "--before-each", "ü = 1"],
        [*QUICK, "--processes", "2"],
        [*QUICK, "-P", "größe=é", "-s", "assert größe == 'é'", "--items", "len(größe)"],
        ["cold", "--calls", "1"],
    ],
)
@pytest.mark.slow
def test_code_that_is_not_ascii_in_the_c_locale(command):
    code, outputs = "assert ord(é) == 233", ["-o", "é.json", "-o", "é.html"]
    status, _, err = run_truelap(*command, "-s", "é = 'é'", code, *outputs, env=C_LOCALE)
    assert (status, err) == (0, "")
    assert truelap.load("é.json")[0].name == code


@pytest.mark.slow
def test_names_that_are_not_ascii_in_the_c_locale():
    Path("é.py").write_text("def größe(): return abs, (1.0,)\nü = abs", encoding="utf-8")
    options = ["--reference", "ü", "--name", "ß", "--devices", "cpu", "-o", "v.json"]
    status, _, err = run_truelap("verify", "é.py:größe", *options, env=C_LOCALE)
    assert (status, err, truelap.load("v.json")[0].name) == (0, "", "ß")
