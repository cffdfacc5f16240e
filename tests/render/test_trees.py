"""Trees on a page, and indented rows in text and Markdown. test_browser.py opens the pages."""

import html
import math
import re

import pytest
from markdown_it import MarkdownIt

from truelap.render.blocks import Branch, Charts, Report, Row, Table, Tree
from truelap.render.html.page import to_html
from truelap.render.html.trees import TreeLayout
from truelap.render.markdown import to_markdown
from truelap.render.text import to_text


def branch(name, milliseconds, *children, note=""):
    return Branch(name, milliseconds / 1e3, [f"{milliseconds} ms", "1"], note, children)


ATTENTION = branch("attn", 25, branch("qkv", 15), branch("out", 5))
MLP = branch("mlp", 50, branch("up", 30), branch("down", 18, note="fused with `gelu`"))
MODEL = [
    branch("model", 90, branch("block", 80, branch("norm", 1), ATTENTION, MLP), branch("head", 9)),
    branch("optimizer", 10, branch("adam", 10, branch("foreach_add", 4))),
    branch("not attributed", 0),
]


def chain(levels, size=1.0):
    node = Branch("leaf", size)
    for level in range(levels - 1):
        node = Branch(f"level {level}", size, children=[node])
    return node


def page_of(*branches):
    return to_html([Report("a", "", "", [Charts([Tree("Modules", branches, ["GPU", "calls"])])])])


def test_boxes_lie_under_their_parent_as_wide_as_their_time():
    flames = {flame.name: flame for flame in TreeLayout(Tree("", MODEL)).flames}
    places = [(f.level, f.left, f.width) for f in map(flames.get, ("mlp", "down", "optimizer"))]
    assert places == [(2, 26, 50), (3, 56, 18), (0, 90, 10)]
    assert flames["mlp"].tooltip == "mlp: 50.0 ms, 50%"


def test_children_that_overlap_are_squeezed_under_their_parent():
    roots = [branch("streams", 5, branch("a", 5), branch("b", 5)), branch("rest", 5)]
    _, a, b, _ = TreeLayout(Tree("", roots)).flames
    assert (a.width, b.left + b.width, b.tooltip) == (25, 50, "b: 5.00 ms, 50%")


def test_the_first_level_and_the_largest_path_are_open():
    rows = [row for row in TreeLayout(Tree("", MODEL)).rows if row.nests]
    assert [row.name for row in rows if row.is_open] == ["model", "block", "mlp", "optimizer"]
    assert [row.name for row in rows if not row.is_open] == ["attn", "adam"]
    page = page_of(*MODEL)
    assert ("fused with <code>gelu</code>" in page, "are shown" in page) == (True, False)


def test_a_wide_tree_keeps_its_largest_rows_and_its_first_level():
    leaves = [branch(f"leaf {i}.", i) for i in range(20_000)]
    page = page_of(branch("model", 2e8, *leaves), branch("not attributed", 0))
    names = ("leaf 19999.", "not attributed", "19,202 left out", "Of 20,002 rows, 800", "leaf 5.")
    assert [name in page for name in names] == [True, True, True, True, False]
    assert len(page) < 300_000


@pytest.mark.parametrize("levels", [60, 2000])
def test_a_deep_tree_is_cut_and_says_so(levels):
    page = page_of(chain(levels))
    assert f"Of {levels:,} rows, 32 are shown" in page
    assert page.count("<details") == page.count("</details>") == 33  # one holds the text


@pytest.mark.parametrize("size", [0.0, -1.0, math.nan, math.inf])
def test_a_size_that_cannot_be_drawn_still_has_its_row(size):
    layout = TreeLayout(Tree("", [chain(2, size)]))
    assert (layout.flames, [row.share for row in layout.rows]) == ([], [0, 0])


def test_text_and_markdown_skip_a_tree():
    report = Report("a", "", "", [Charts([Tree("Modules", MODEL)])])
    assert "mlp" not in to_text(report) + to_markdown(report)


def test_leading_spaces_indent_a_name_and_its_note():
    rows = [Row("top", ["1"]), Row("  middle", ["2"]), Row(f"    {'x' * 75}", ["3"])]
    report = Report("a", "", "", [Table("", [*rows, Row(f"    {'y' * 60}", ["4"], "a note")])])
    lines = [line for line in to_text(report).split("\n")[1:] if re.search("[a-z]", line)]
    assert [len(line) - len(line.lstrip()) for line in lines] == [2, 4, 6, 6, 6, 8]
    page = MarkdownIt().enable("table").render(to_markdown(report))
    names = [html.unescape(name) for name in re.findall(r"<tr>\n<td>(.*?)</td>", page, re.S)]
    assert [len(name) - len(name.lstrip()) for name in names] == [0, 2, 4, 4]
