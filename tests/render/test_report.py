import csv
import html
import io
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import truelap
from tests.helpers import DATA, words
from truelap.core.units import duration
from truelap.features.regression.result import Change, Diff
from truelap.render.text import printable
from truelap.results.export import to_csv, to_html, to_markdown

MATMUL, _, SMALL_LAYERS = truelap.load(DATA / "v1-bench.json")
(CHECKUP,) = truelap.load(DATA / "v1-doctor.json")


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (2e-8, "20.0 ns"),
        (406e-6, "406 µs"),
        (999.7e-6, "1.00 ms"),
        (0.01, "10.0 ms"),
        (75, "75.0 s"),
    ],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_a_report_has_each_clock_the_kernels_and_a_verdict():
    lines = str(SMALL_LAYERS).splitlines()
    for name in ("wall", "host", "pipelined", "device"):
        median = duration(getattr(SMALL_LAYERS, name).median)
        assert any(line.split()[0] == name and median in line for line in lines)
    assert any("layer_norm" in line and " 50 " in line for line in lines)
    assert lines[-1].startswith("Launch-bound: ")


@given(st.text(max_size=300))
def test_any_name_fits_80_columns_without_control_characters(name):
    kernels = tuple(replace(MATMUL.kernels[0], name=name) for _ in range(9))
    for line in str(replace(MATMUL, name=name, kernels=kernels)).split("\n"):
        assert len(line) <= 80
        assert not set(line) & set("\x1b\r\x07\x9b\u202e")


def test_markup_stays_text():
    result = replace(MATMUL, name="<script>```\n# [b]x")
    assert "<script>" not in to_html([result]) + result._repr_html_()
    assert "&lt;script&gt;" in result._repr_html_()
    page = MarkdownIt().render(to_markdown([result]))
    assert page.startswith("<p><strong>&lt;script&gt;```\\n# [b]x</strong>")


def test_csv_has_seconds_no_formulas_and_no_false_zeros():
    result = replace(MATMUL, name='=cmd|"a,b"', device=None, methods={"device": "why"})
    rows = {row["clock"]: row for row in csv.DictReader(io.StringIO(to_csv([result, CHECKUP])))}
    assert rows["wall"]["name"] == '\'=cmd|"a,b"'
    assert float(rows["wall"]["median_s"]) == MATMUL.wall.median
    assert (rows["device"]["median_s"], rows["device"]["method"]) == ("", "not measured: why")


def test_a_checkup_fails_on_a_wrong_reading_and_admits_a_missing_one():
    check = CHECKUP.checks[-1]
    wrong = replace(CHECKUP, checks=(replace(check, measured=2 * check.expected),))
    missing = replace(CHECKUP, checks=(replace(check, measured=None),))
    endings = [str(c).splitlines()[-1].partition(":")[0] for c in (CHECKUP, wrong, missing)]
    assert endings == ["Healthy", "Failed", "Incomplete"]
    assert (CHECKUP.ok, wrong.ok) == (True, False)


@given(st.text("ab |*_`[]()<>&\\!#@~$\n", min_size=1).filter(str.strip))
def test_any_name_stays_text_in_a_markdown_table(name):
    result = Diff(name="diff", rows=(Change(name, "missing", name),), fail_above=0.05)
    page = MarkdownIt().enable(["table", "strikethrough"]).render(to_markdown([result]))
    cells = re.findall(r"<td[^>]*>(.*?)</td>", page)
    assert not any("<" in cell for cell in cells)
    assert (len(cells), html.unescape(cells[0]).replace("\u200b", "").lstrip()) == (
        6,
        printable(name).strip(),
    )


@given(st.text(max_size=200))
def test_any_name_fits_a_table_of_80_columns(name):
    result = Diff(name=name, rows=(Change(name, "other-hardware", name),), fail_above=0.05)
    assert max(map(len, str(result).split("\n"))) <= 80


def test_a_host_that_slows_between_passes_does_not_flatter_the_graph():
    _, adds, _ = truelap.load(DATA / "v1-bench-explained.json")
    slowed = replace(adds, pipelined=replace(adds.pipelined, median=10 * adds.wall.median))
    gain = adds.wall.median / adds.graph.pipelined.median
    assert f"({gain:.0f}x faster)" in words(slowed)


def test_a_stage_is_blamed_only_if_loading_explains_the_wait():
    (tuning,) = truelap.load(DATA / "v1-loader.json")
    far = replace(tuning, floor=tuning.winner.step / 3)
    assert "__getitem__ cheaper" in words(replace(far, batch=0.04))
    assert "larger batches" in words(replace(far, batch=0.001))


def test_a_script_with_a_space_in_its_name_is_named_whole():
    (run,) = truelap.load(DATA / "v1-run-timeline.json")
    line = replace(run.lines[0], location="my train.py:14", time=1.0)
    phases = run.phases | {"other": 0.07, "forward": 0.0, "backward": 0.0}
    assert "most in my train.py:14;" in words(replace(run, phases=phases, lines=(line,)))


def test_a_change_that_allows_for_the_host_also_shows_what_was_read():
    change = Change("a", "inconclusive", "", "wall", 1.0, 2.0, 1.5, 1.1, 2.2)
    shown = words(Diff(name="diff", rows=(change,), fail_above=0.05))
    assert ("+50.0%*" in shown, "+100.0%" in shown) == (True, True)


def test_a_rate_that_overflows_is_still_shown():
    run = replace(truelap.load(DATA / "v1-run.json")[0], samples=1e308)
    assert "inf samples/s" in words(run)
