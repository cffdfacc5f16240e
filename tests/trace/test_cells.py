from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from truelap.core.stats.series import union_length
from truelap.features.profiling.compiled import with_modules
from truelap.trace import cells
from truelap.trace.cells import PYTHON, Cell, EventCosts, Origin, Stretch
from truelap.trace.model import Activity, HostCall, OperatorCall

FREE = EventCosts(0, 0, 0)
A, B = Origin("a"), Origin("b", backward=True)
STRETCHES = [Stretch(0, A), Stretch(10, None), Stretch(12, B), Stretch(30, None)]


def sliced(operators, stretches=STRETCHES):
    return cells.sliced(stretches, operators, lambda name: name == "aten::linear", FREE)


def kernel(name, start, end, launch):
    return Activity("kernel", name, "cuda:0", 7, start, end, launch)


def test_work_belongs_to_its_launch_and_a_wait_to_no_ones_host_time():
    operators = [
        OperatorCall("aten::linear", 1, 8),
        OperatorCall("aten::addmm", 2, 7),
        OperatorCall("aten::expand", 3, 4),
        OperatorCall("aten::item", 14, 29),
    ]
    calls = [
        HostCall("cudaLaunchKernel", 5, 5, 1),
        HostCall("cuLaunchKernel", 9, 9, 2),
        HostCall("cudaGraphLaunch", 13, 13, 3),
        HostCall("cudaStreamSynchronize", 15, 28, 4),
        HostCall("cuStreamSynchronize", 16, 27, 4),
    ]
    work = [
        kernel("gemm", 6, 20, 1),
        kernel("own", 20, 24, 2),
        kernel("k", 24, 26, 3),
        kernel("lost", 26, 27, 9),
    ]
    found = cells.tallied(sliced(operators), work, calls, FREE)
    assert {cell[:2]: (t.device, t.host, t.wait) for cell, t in found.items()} == {
        (A, PYTHON): (0, 3, 0),
        (A, "aten::linear"): (0, 2, 0),
        (A, "aten::addmm"): (14, 5, 0),
        (A, "own"): (4, 0, 0),
        (B, PYTHON): (0, 3, 0),
        (B, "CUDA graph"): (2, 0, 0),
        (B, "aten::item"): (0, 2, 13),
        (Origin(part="not attributed"), "lost"): (1, 0, 0),
    }


spans = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), max_size=8)


@given(spans)
def test_overlapping_work_adds_up_to_the_busy_time(drawn):
    work = [kernel("k", start, start + length, 0) for start, length in drawn]
    shares = cells.shares_of_busy_time(work)
    assert sum(shares) == approx(union_length((a.start, a.end) for a in work))
    assert all(0 <= share <= length for share, (_, length) in zip(shares, drawn, strict=True))


@given(spans, st.sampled_from(["aten::linear", "aten::mm"]))
def test_host_time_adds_up_however_operators_overlap(drawn, name):
    operators = [OperatorCall(name, start, start + length) for start, length in drawn]
    tallies = cells.tallied(sliced(operators), [], [], FREE).values()
    assert (sum(t.host for t in tallies), all(t.host >= 0 for t in tallies)) == (28, True)


def test_fused_work_goes_to_the_smallest_module_around_it():
    whole = Origin("", compiled=True)
    shapes = [((8, 64), (64, 256)), ((8, 256), (256, 128)), ((8, 128), (128, 1000))]
    padded = [*shapes[:2], ((8, 128), (128, 1008))]
    operators = [OperatorCall("aten::mm", 2 * i + 1, 2 * i + 2, s) for i, s in enumerate(padded)]
    names = "h.0.up", "h.0.down", "head"
    uncompiled = [
        Cell(Origin(name, compiled=True), "aten::addmm", (s[1][1:], *s))
        for name, s in zip(names, shapes, strict=True)
    ]
    slices = sliced(operators, [Stretch(0, whole), Stretch(9, None)])
    modules = [piece.cell.origin.module for piece in with_modules(slices, uncompiled)[:-1]]
    assert modules == ["", "h.0.up", "h.0", "h.0.down", "", "head", ""]
    assert with_modules(slices, uncompiled * 2) == slices
