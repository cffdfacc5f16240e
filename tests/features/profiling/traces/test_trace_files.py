"""Files that are cut short, damaged, too large, or no traces at all."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import truelap
from tests.features.profiling.traces.planted import ALL_REDUCE, Planted
from tests.features.profiling.traces.test_planted_times import training
from tests.helpers import DATA, codes, words
from truelap.cli import main
from truelap.core.log import showing_progress
from truelap.trace.exported import stream
from truelap.trace.exported.composites import COMPOSITES

WHOLE = training(2000).text().encode()
RECORDED = (DATA / "traces/no-stacks.json.gz").read_bytes()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("traces") / "trace.json"


def shown_or_refused(path, content):
    """The profile, which can be shown, saved and loaded; or None if the file is refused."""
    path.write_bytes(content)
    try:
        found = truelap.read_trace(path)
    except ValueError as error:
        if not str(error).startswith(f"cannot read {path}: it ") and "no operators" not in str(
            error
        ):
            raise
        return None
    found.save(saved := path.with_name("saved.json"))
    assert str(truelap.load(saved)[0]) == str(found)
    return found


@pytest.mark.parametrize("whole", [WHOLE, RECORDED], ids=["plain", "packed"])
@settings(max_examples=40)
@given(share=st.floats(0, 0.99))
def test_a_file_that_is_cut_anywhere_says_so_and_has_no_verdict(path, whole, share):
    found = shown_or_refused(path, whole[: int(share * len(whole))])
    assert found or share < 0.2
    assert not found or (found.verdict, "trace-cut-short" in codes(found)) == ("unknown", True)


def test_a_file_that_is_cut_short_gives_its_whole_steps(path, capsys):
    path.write_bytes(WHOLE[:-300])
    assert (truelap.read_trace(path).total, main(["profile", str(path)])) == (approx(950e-6), 0)
    assert "trace.json is cut short" in words(capsys.readouterr().out)


def test_a_file_with_many_malformed_events_has_no_verdict(path):
    found = shown_or_refused(path, WHOLE.replace(b'"dur": 600', b'"dur": "600"'))
    assert (found.verdict, "3 malformed events" in words(found)) == ("unknown", True)


@settings(max_examples=150)
@given(st.data())
def test_no_value_in_an_event_or_the_header_breaks_the_reader(path, data):
    trace = training(50).module("Net_0", 50, 60).launch(70, 80, 9, ALL_REDUCE)
    trace.add("cpu_op", "aten::add", 400, 5, **{"Input Dims": [[2]], "Input type": ["float"]})
    trace.launch(401, 402, 9, grid=[1], block=[32], **{"registers per thread": 8})
    sizes = dict.fromkeys(("regsPerMultiprocessor", "sharedMemPerMultiprocessor"), 65536)
    gpu = trace.header["deviceProperties"][0] | sizes | {"maxThreadsPerMultiprocessor": 2048}
    trace.header |= {"deviceProperties": [gpu], "baseTimeNanoseconds": 5}
    holders = [gpu, trace.header, *trace.events[:9], *trace.events[-6:]]
    holders += [each["args"] for each in holders if each.get("args")]
    for holder in data.draw(st.lists(st.sampled_from(holders), min_size=1, max_size=6)):
        holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(VALUES)
    shown_or_refused(path, trace.text().encode())


@given(st.data())
def test_ranges_may_overlap_in_any_way(path, data):
    trace, times = Planted(), st.integers(0, 40)
    kinds = [
        lambda a, b, n: trace.step(n, a, b),
        lambda a, b, n: trace.operator(
            ("aten::mm", "aten::linear", "x::y")[n], a, b, 1 + n // 2, n
        ),
        lambda a, b, n: trace.node(n, a, b, 1 + n % 2),
        lambda a, b, n: trace.module(f"Net_{n}", a, b, 1 + n // 2),
        lambda a, b, n: trace.launch(a, b, n, thread=n),
        lambda a, b, n: trace.add("user_annotation", ("gloo:x", "Optimizer.x", "lap")[n], a, b),
        lambda a, b, n: trace.add("cuda_runtime", "cudaDeviceSynchronize", a, b),
    ]
    for kind in data.draw(st.lists(st.sampled_from(kinds), max_size=12)):
        kind(data.draw(times), data.draw(times), data.draw(st.integers(0, 2)))
    if found := shown_or_refused(path, trace.text().encode()):
        assert sum(cost.time for cost in found.phases.values()) == approx(found.total)


@given(st.randoms(use_true_random=False))
def test_the_order_of_events_does_not_matter(path, random):
    trace = training(2000)
    expected = truelap.read_trace(trace.write(path))
    random.shuffle(trace.events)
    found = truelap.read_trace(trace.write(path))
    assert (found.phases, found.operators) == (expected.phases, expected.operators)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"step,loss\n1,2", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"benchmarks": []}', "it is JSON, but not torch.profiler's"),
        (b'[{"ph": "X", "name": "f", "ts": 1, "dur": 1}]', "a trace, but not torch.profiler's"),
        (b'{"schemaVersion": 1, "traceEvents": []}', "no operators, kernels or steps"),
        ((DATA / "v1-profile.json").read_bytes(), "`truelap report` shows"),
        (WHOLE.replace(b'#2", "pid": 7', b'#2", "pid": 8'), "several processes"),
    ],
    ids=range(8),
)
def test_what_is_no_trace_gets_its_cause_and_exit_code_2(path, capsys, content, cause):
    path.write_bytes(content)
    assert main(["profile", str(path)]) == 2
    assert cause in words(capsys.readouterr().err)


@pytest.mark.parametrize("name", ["none.json", "none/", "."])
def test_nothing_to_read(tmp_path, capsys, name):
    assert main(["profile", f"{tmp_path}/{name}"]) == 2
    assert " no " in words(capsys.readouterr().err)


@pytest.mark.parametrize(
    ("limit", "filling", "cause"),
    [("LARGEST", b'{"ph": "i"},', "the most that"), ("_LONGEST_GAP", b" ", "without an event")],
)
def test_a_file_that_unpacks_past_a_limit(path, capsys, monkeypatch, limit, filling, cause):
    monkeypatch.setattr(stream, limit, 1 << 20)
    path.write_bytes(gzip.compress(b'{"traceEvents": [' + filling * ((4 << 20) // len(filling))))
    assert main(["profile", str(path)]) == 2
    assert cause in words(capsys.readouterr().err)


@pytest.mark.parametrize(
    "saved",
    [
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: json.dumps(json.loads(content), indent=2).replace("\n", "\r\n").encode(),
        lambda content: gzip.compress(content),
        lambda content: json.dumps(json.loads(content, parse_int=float)).encode(),
        lambda content: content.replace(b"}]}", b"},]}"),
        lambda content: content.replace(b'"k"', b'"k\xff\x01"'),
    ],
)
def test_files_as_they_are_really_saved(path, saved):
    found = shown_or_refused(path, saved(WHOLE))
    assert (found.total, found.findings) == (approx(950e-6), ())


def test_names_stay_text(tmp_path):
    name = "=<script>\x1b[2J|x"
    trace = Planted().step(0, 0, 99).module(f"{name}_0", 0, 90).add("user_annotation", name, 0, 80)
    found = truelap.read_trace(trace.launch(1, 5, 90, name).write(tmp_path / "trace.json"))
    for ending in ("html", "csv"):
        found.save(tmp_path / f"saved.{ending}")
    assert ("\x1b" in str(found), name in found.laps) == (False, True)
    assert "=<script>" not in (tmp_path / "saved.html").read_text()
    assert ",=<" not in (tmp_path / "saved.csv").read_text()


def test_a_long_read_shows_a_progress_bar(path, monkeypatch):
    monkeypatch.setattr(stream, "_BETWEEN_UPDATES", 1000)
    path.write_bytes(WHOLE)
    with showing_progress((stages := []).append):
        truelap.read_trace(path)
    assert stages[-1] == f"[{'█' * 20}] 100% reading"


def test_the_listed_operators_only_call_others():
    pytest.importorskip("torch")
    from truelap.backends.pytorch.operator_ranges import is_composite

    assert {name for name in COMPOSITES if not is_composite(name)} == set()
