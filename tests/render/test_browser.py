"""Pages of real GPU results, in Chromium."""

import json
import shutil

import pytest

import truelap
from tests.helpers import DATA, words
from tests.render.test_trees import MODEL, chain, page_of
from truelap.catalog import from_json
from truelap.render.blocks import Branch, Charts, Report, Row, Table, Tree, bar
from truelap.render.html.page import html_fragment, to_html
from truelap.results.base import report_of

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")]
FILES = sorted(DATA.glob("v*.json"))

FAULTS = """() => {
  const faults = [], width = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > width) faults.push("it scrolls sideways");
  for (const label of document.querySelectorAll("svg text, .axis span, .lanes span")) {
    const box = label.getBoundingClientRect();
    if (box.left < 0 || box.right > width) faults.push(`${label.textContent} is cut off`);
    if (box.height < 11) faults.push(`${label.textContent} is too small`);
  }
  for (const label of document.querySelectorAll(".axis span + span")) {
    const [one, next] = [label.previousElementSibling, label].map(e => e.getBoundingClientRect());
    if (one.right > next.left) faults.push(`${label.textContent} overlaps`);
  }
  return faults;
}"""
BRIGHTNESS = """() => ["color", "backgroundColor"].map(
  name => Number(getComputedStyle(document.body)[name].match(/\\d+/)[0]))"""


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM).new_page()


@pytest.fixture
def opened(browser, tmp_path):
    """Each page must ask for nothing but itself, and log no error."""
    events, file = [], tmp_path / "report.html"
    listeners = {
        "request": lambda request: events.append(request.url),
        "console": lambda message: events.append(message.text),
    }
    for listener in listeners.items():
        browser.on(*listener)

    def open_page(results):
        truelap.save(results, file)
        browser.set_viewport_size({"width": 1000, "height": 700})
        browser.goto(file.as_uri())
        return browser

    yield open_page
    for listener in listeners.items():
        browser.remove_listener(*listener)
    assert events == [file.as_uri()]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_verdict_comes_first_and_all_is_legible_on_a_phone(opened, path):
    page = opened(result := truelap.load(path)[0])
    verdict, picture = (page.locator(part).first for part in (".verdict", "svg"))
    assert words(verdict.inner_text()) == words(report_of(result).verdict)
    assert verdict.bounding_box()["y"] < min(150, picture.bounding_box()["y"])
    for width in (1000, 800, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate(FAULTS) == []
    assert len(page.content()) < 300_000


def test_only_a_table_that_goes_on_fades_at_its_edge(opened):
    page = opened(truelap.load(DATA / "v1-compare.json"))
    faded = """() => [...document.querySelectorAll(".scrolls")].some(
        table => getComputedStyle(table).maskImage != "none")"""
    assert not page.evaluate(faded)
    page.set_viewport_size({"width": 320, "height": 700})
    page.wait_for_function(faded)


def test_light_and_dark(opened):
    page = opened(truelap.load(DATA / "v1-cold.json"))
    for scheme, sign in (("dark", 1), ("light", -1)):
        page.emulate_media(color_scheme=scheme)
        text, ground = page.evaluate(BRIGHTNESS)
        assert sign * (text - ground) > 180


def test_bars_are_as_long_as_their_times(opened):
    timing = truelap.load(DATA / "v1-bench-timeline.json")[1]
    bars = opened(timing).locator(".lanes").first.locator("rect").all()
    wall, *_, device = (bar.bounding_box()["width"] for bar in bars)
    assert device / wall == pytest.approx(timing.device.median / timing.wall.median, rel=0.01)


def test_any_text_in_a_result_stays_text(opened):
    markup = "</title></pre></style>\"'><marquee onstart=1>`<marquee>`{{7*7}}\x1b[2J\udc80"

    def marked(value, key=None):
        if isinstance(value, dict):
            own = key in ("stages", "facts", "params", "apart", "causes")
            return {k + markup * own: marked(v, k) for k, v in value.items()}
        if isinstance(value, list):
            return [marked(item) for item in value]
        return value + markup if isinstance(value, str) and key != "kind" else value

    documents = (marked(json.loads(path.read_text())) for path in FILES)
    page = opened([from_json(json.dumps(document).encode())[0] for document in documents])
    assert page.locator("marquee, [onstart], script").count() == 0
    assert page.locator("section").count() == len(FILES) + 1
    assert "<marquee onstart=1>`<marquee>`{{7*7}}\\x1b[2J" in page.locator("h1").nth(1).inner_text()


def test_a_notebook_keeps_its_own_look(browser):
    shown = truelap.load(DATA / "v1-run-timeline.json")[0]._repr_html_()
    browser.set_content(f'<body style="color: rgb(1, 2, 3)"><h1 id="own">cell</h1>{shown}')
    style = "element => ['color', 'fontWeight'].map(name => getComputedStyle(element)[name])"
    assert browser.locator("#own").evaluate(style) == ["rgb(1, 2, 3)", "700"]
    assert browser.locator(".truelap h1").evaluate(style) == ["rgb(1, 2, 3)", "650"]


def test_a_trees_rows_open_and_its_columns_stay_aligned(browser):
    browser.set_viewport_size({"width": 1000, "height": 700})
    browser.set_content(page_of(*MODEL))
    row = browser.locator(".twig", has_text="qkv")
    assert not row.is_visible()
    browser.locator("summary", has_text="attn").click()
    assert row.is_visible()
    for column in (2, 3):
        cells = browser.locator(f".twig > :nth-child({column})").all()
        assert len({round(b["x"] + b["width"]) for b in (c.bounding_box() for c in cells)}) == 1


@pytest.mark.parametrize("width", [1000, 360])
def test_a_flame_graph_is_to_scale_and_labelled_where_there_is_room(browser, width):
    tree = Tree("Modules", [*MODEL, chain(60, 1e-3)], ["GPU", "calls"])
    browser.set_viewport_size({"width": width, "height": 700})
    browser.set_content(html_fragment(Report("a", "", "", [Charts([tree])])))
    boxes = {name: browser.locator(f".flames [title^='{name}:']") for name in ("mlp", "norm")}
    whole = browser.locator(".flames").bounding_box()["width"]
    assert boxes["mlp"].bounding_box()["width"] / whole == pytest.approx(50 / 101, abs=0.005)
    assert [box.locator("span").is_visible() for box in boxes.values()] == [True, False]
    assert browser.evaluate(FAULTS) == []


def test_any_text_in_a_tree_stays_text(browser):
    markup = "\"'></div></details><marquee onstart=1>\x1b\udc80"
    leaf = Branch(markup, 1.0, [markup], markup)
    tree = Tree(markup, [leaf._replace(children=[leaf])], [markup], markup)
    browser.set_content(to_html([Report("a", "", "", [Charts([tree])])]))
    assert browser.locator("marquee, [onstart]").count() == 0
    assert browser.locator(".tree details .twig").count() == 2
    assert "<marquee onstart=1>\\x1b" in browser.locator(".flames div").first.get_attribute("title")


@pytest.mark.parametrize("row", [Row, lambda name: bar(name, 1.0, "red")], ids=["plain", "bars"])
def test_leading_spaces_indent_a_name_on_a_page(browser, row):
    table = Table("", [row(name) for name in ("top", "  middle", "    bottom")])
    browser.set_content(to_html([Report("a", "", "", [table])]))
    starts = """names => names.map(name => {
        const range = document.createRange();
        range.selectNodeContents(name);
        return range.getBoundingClientRect().left })"""
    top, middle, bottom = browser.locator("td, .lanes .name").evaluate_all(starts)
    assert bottom - middle == pytest.approx(middle - top, abs=0.1)
    assert middle - top > 10
