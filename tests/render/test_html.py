"""Pages, and the figures in them. test_browser.py opens them."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truelap
from tests.features.distributed import synthetic
from tests.helpers import DATA, words
from truelap.core.estimate import estimate
from truelap.features.distributed.job.analysis import with_jobs
from truelap.render.axes import fit_scale, scales_of
from truelap.render.blocks import Charts, Piece
from truelap.render.html import drawing
from truelap.render.plots import Axis, extremes
from truelap.results.base import report_of
from truelap.results.export import to_html
from truelap.results.findings import Finding

CONVNEXT, TRITON, OVERLAP = truelap.load(DATA / "v1-bench-timeline.json")


def figures(result):
    blocks = report_of(result).blocks
    drawn = (
        c for block in blocks for c in (block.charts if isinstance(block, Charts) else [block])
    )
    return {getattr(chart, "title", ""): chart for chart in drawn}


@pytest.mark.parametrize(
    ("file", "titles"),
    [
        ("bench-timeline", ["host and the GPU", "Roofline", "order taken", "distribution"]),
        ("cold", ["The first call"]),
        ("compare", ["Time over that of"]),
        ("diff", ["New time over old"]),
        ("doctor-ceilings", ["Self-check", "Bandwidth"]),
        ("job", ["The ranks"]),
        ("loader", ["by the number of workers"]),
        ("methods", ["each way of timing"]),
        ("run-timeline", ["Phases over the steps", "host and the GPU", "Loading a sample"]),
        ("scale", ["against the ideal", "The ranks"]),
        ("sweep", ["time", "Throughput"]),
        ("verify", ["Values of", "Relative error"]),
    ],
)
def test_each_kind_has_its_pictures(file, titles):
    drawn = " ".join(figures(truelap.load(DATA / f"v1-{file}.json")[0]))
    assert [title for title in titles if title not in drawn] == []


@given(
    st.lists(st.floats(allow_nan=False)),
    st.sampled_from(["linear", "log", "either"]),
    st.sampled_from(["s", "x", "%", "#", "", "B/s"]),
    st.booleans(),
)
def test_a_scale_keeps_any_values_in_order_and_in_the_picture(values, kind, unit, from_zero):
    scale = fit_scale(Axis("", unit, kind, from_zero), values)
    places = [scale.at(value) for value in sorted(values)]
    assert (places, len(scale.ticks) <= 6) == (sorted(places), True)
    assert all(0 <= place <= 100 for place in places)


def test_ticks_tell_close_values_apart():
    assert list(fit_scale(Axis(from_zero=False), [407.15e-6, 407.65e-6]).ticks.values()) == [
        *("407.2 µs", "407.4 µs", "407.6 µs")
    ]


def test_brief_kernels_are_drawn_as_high_as_the_gpu_is_busy():
    pieces = [Piece(i / 4000, (i + 0.3) / 4000, "green") for i in range(4000)]
    wide, thin = drawing.boxes(pieces, fit_scale(Axis(), [0, 1], 0))
    heights = [float(height) for height in re.findall(r"v-([\d.]+)", thin["green"])]
    assert (wide, sum(heights) / 400) == ([], pytest.approx(0.3, abs=0.01))


def test_no_spike_is_lost_from_a_long_series_or_its_histogram():
    samples = [1 + math.sin(i) / 100 for i in range(100_000)]
    samples[54_321] = 9
    dots = extremes(samples, 0)
    assert (len(dots) <= 300, max(dots, key=lambda dot: dot.y)[:2]) == (True, (54_321, 9))
    histogram = figures(replace(TRITON, wall=estimate(samples)))["Wall time, distribution"]
    assert sum(dot.y for dot in histogram.series[0].dots[::2]) == 99_999
    assert "1, up to 9.00 s" in histogram.caption


def test_the_roofline_puts_the_call_under_its_ceiling():
    roof, (dot,) = (series.dots for series in figures(CONVNEXT)["Roofline"].series)
    memory = CONVNEXT.roofline.memory
    assert dot.y / (dot.x * roof[0].y / roof[0].x) == pytest.approx(memory.share)


@pytest.mark.slow
def test_the_heat_map_marks_one_straggler_among_a_thousand_ranks():
    job = with_jobs(synthetic.job(1000, slow=617, delay=5, steps=8))[0]
    lanes = {lane.name: lane.pieces for lane in figures(job)["The ranks"].rows}
    assert [cell.note for cell in lanes["data"] if cell.strength > 0.5] == ["rank 617: 5.00 ms"]
    assert not [cell for cell in lanes["forward"] if cell.strength > 0.5]


def test_of_many_results_all_are_listed_and_those_with_findings_drawn():
    results = [replace(TRITON, name=f"kernel {i}") for i in range(500)]
    results[400] = replace(results[400], findings=(Finding("throttled", "Hot.", "Wait."),))
    page = to_html(results)
    assert ("kernel 499" in page, "Hot." in page, len(page) < 1e6) == (True, True, True)
    assert "0 results" in to_html([])


def test_a_failed_verification_shows_in_its_pictures():
    wrong = np.ones(9000)
    wrong[777], wrong[5001] = np.nan, 3
    errors = figures(truelap.verify(wrong.copy, reference=np.ones(9000), devices="cpu"))
    assert "NaN or infinity on cpu, in 1 element" in errors["Relative error"].caption
    assert [dot.y for dot in errors["Relative error"].series[-1].dots] == [2]


def test_a_failed_point_is_named_under_the_curve(cpu):
    sweep = truelap.sweep(lambda n: lambda: cpu.work(1e-3 / n), n=[1, 0, 2])
    assert "not drawn: n=0" in figures(sweep)["Wall time"].caption


def test_a_zero_does_not_crowd_a_wide_sweep_into_a_corner(cpu):
    sweep = truelap.sweep(lambda n: lambda: cpu.work(1e-3), n=[0, 10, 100, 1000, 10000])
    plot = figures(sweep)["Wall time"]
    x = scales_of(plot)[0]
    assert np.diff([x.at(dot.x) for dot in plot.series[0].dots]) == pytest.approx(23.15, abs=0.01)
    assert list(x.ticks.values()) == ["0", "10", "100", "1000", "10000"]
    assert "not placed to scale" in plot.caption


def test_laps_alone_get_a_row_each_and_a_verdict():
    with truelap.watch() as w:
        for _ in range(20):
            with truelap.lap("outer"), truelap.lap("inner"):
                pass
        with truelap.lap("once"):
            pass
    lanes = figures(w.result)["A few laps on the host"].rows
    assert {lane.name: len(lane.pieces) for lane in lanes} == {"outer": 8, "inner": 8}
    assert "the lap '" in words(w.result)


def test_a_page_shows_how_a_run_ended_and_what_was_not_measured():
    def in_view(run):
        return to_html([run]).partition("<details>")[0]

    (run,) = truelap.load(DATA / "v1-run-timeline.json")
    stopped = replace(run, step=None, apart={}, ended="the script raised KeyError")
    assert "the script raised KeyError" in in_view(stopped)
    unseen = replace(run, phases=run.phases | {"data": 0.0}, has_loader=False)
    assert ["not measured" in in_view(each) for each in (run, unseen)] == [False, True]
