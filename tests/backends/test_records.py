"""Buffers recorded on a real GPU by tests/gpu/record.py, which lists the four calls in them."""

import base64
import json
import zlib
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tests.helpers import DATA
from truelap.backends.cuda.kernels import MARK, SPIN
from truelap.backends.cuda.records import (
    KERNEL,
    GraphKernel,
    RecordParser,
    Synchronization,
    live_trace,
    split_into_calls,
)
from truelap.core.errors import Unavailable
from truelap.core.stats.series import union_length
from truelap.trace.model import Activity, HostCall


def recorded(version="13.0", scale=1):
    saved = json.loads((DATA / f"activity-cupti-{version}.json").read_text())

    def seconds_at(ticks):
        return (ticks - saved["on_host"][0][0]) * saved["tick"] * scale

    parser = RecordParser(seconds_at, lambda at: saved["names"][str(at)], "{} {}".format)
    records = [
        parser.parse(zlib.decompress(base64.b64decode(content)), at)
        for content, offsets in saved["buffers"]
        for at in offsets
    ]
    return records, [tuple(map(seconds_at, span)) for span in saved["on_host"]]


def kernel(launch, start=1.0, end=2.0, name="k"):
    return Activity("kernel", name, "cuda:0", 7, start, end, launch)


@pytest.mark.parametrize("version", ["12.8", "13.0", "13.5"])
def test_real_buffers(version):
    single, overlapping, memory, empty = calls = split_into_calls(*recorded(version))
    (spin,) = single.activities
    assert (spin.kind, spin.name, spin.device) == ("kernel", SPIN, "cuda:0")
    assert (spin.blocks, spin.threads, spin.shared_bytes) == (1, 1, 0)
    assert spin.local_reserved_bytes == 576 * 132 * 2048  # on an H200, for a kernel that uses none
    assert 0 < spin.registers <= 32
    launches = [min(a.launch for a in call.activities) for call in calls[:3]]
    assert 0 < launches[0] < launches[1] < launches[2]
    assert spin.end - spin.start == approx(100e-6, abs=1e-6)
    assert len({a.stream for a in overlapping.activities} - {spin.stream}) == 2
    assert union_length((a.start, a.end) for a in overlapping.activities) == approx(1e-3, rel=0.2)
    assert sorted(a.name for a in memory.activities) == ["copy device to host", "memset"]
    assert {a.stream for a in memory.activities} == {spin.stream}
    assert empty.activities == ()
    assert [len(call.waits) for call in calls] == [0, 0, 1, 0]
    assert [call.unjoined > 0.5e-3 for call in calls] == [False, True, False, False]


@given(st.randoms())
def test_the_order_of_delivery_does_not_matter(shuffler):
    records, on_host = recorded()
    expected = split_into_calls(records, on_host)
    shuffler.shuffle(records)
    for got, wanted in zip(split_into_calls(records, on_host), expected, strict=True):
        assert (set(got.activities), got.waits) == (set(wanted.activities), wanted.waits)


def test_ticks_are_scaled():
    (spin,) = split_into_calls(*recorded(scale=0.5))[0].activities
    assert spin.end - spin.start == approx(50e-6, abs=1e-6)


@pytest.mark.parametrize(
    "damage",
    [
        lambda r: None if r.name == MARK else r,
        lambda r: r._replace(start=0, end=0) if r.kind == "memset" else r,
        lambda r: r._replace(launch=0) if r.kind == "memset" else r,
    ],
)
def test_lost_or_incomplete_records_are_refused(damage):
    records, on_host = recorded()
    damaged = [damage(r) if isinstance(r, Activity) else r for r in records]
    with pytest.raises(Unavailable):
        split_into_calls(filter(None, damaged), on_host)


@pytest.mark.parametrize(
    ("kind", "length", "waits"), [(1, 3_000, 0), (1, 90_000, 1), (2, 90_000, 0), (4, 3_000, 1)]
)
def test_polls_and_waits_between_streams_do_not_block_the_host(kind, length, waits):
    marks = [kernel(launch, name=MARK) for launch in (1, 2)]
    (call,) = split_into_calls([*marks, Synchronization(kind, 0.1, 0.1 + length / 1e9)], [(0, 1)])
    assert len(call.waits) == waits


def test_api_calls_belong_to_a_call_only_until_it_returns():
    marks = [kernel(launch, name=MARK) for launch in range(1, 5)]
    made = [HostCall(f"at {start}", start, start) for start in (5, 15, 25, 35, 45)]
    calls = split_into_calls([*marks, *made], [(10, 20), (30, 40)])
    assert [[c.name for c in call.api_calls] for call in calls] == [["at 15"], ["at 35"]]


@given(st.integers(0, 60), st.binary(min_size=196, max_size=196))
def test_any_record_parses_or_is_skipped(kind, body):
    record = RecordParser(float, hex, max).parse(kind.to_bytes(4, "little") + body, 0)
    assert (record is not None) == (kind in (1, 2, 4, 5, 10, 22, 38))


def test_live_work_is_dated_by_the_last_poll_before_its_launch():
    polls = [Synchronization(1, 1.0, 1.1, launch=10), Synchronization(1, 2.0, 2.1, launch=20)]
    work = [kernel(5, 8, 13), kernel(11, 9, 14), kernel(21, 10, 15), kernel(22, 0, 0)]
    lengths = ("cudaMemcpyAsync", 5e-6), ("cudaMemcpyAsync", 5e-4), ("cudaStreamSynchronize", 2e-6)
    calls = [HostCall(name, 3, 3 + t, thread=9) for name, t in (*lengths, ("cudaLaunchKernel", 1))]
    trace = live_trace([*work, *calls, *polls], 0, 20)
    assert [(a.launched, a.end - a.start) for a in trace.activities] == [(1, 5), (2, 5), (2, 0)]
    assert trace.waits == tuple(calls[1:3])


def test_a_graphs_kernels_are_told_from_others():
    parse, record = RecordParser(float, hex, max).parse, bytearray(200)
    record[0] = KERNEL
    assert type(parse(record, 0)) is Activity
    record[156] = 1  # cupti_activity.h: graphId
    assert type(parse(record, 0)) is GraphKernel


@pytest.mark.parametrize("ids", [(3, 3), (11, 11), (21, 21), (900, 901)])
def test_graph_launches_with_wrong_ids_are_refused(ids):
    def split(first, second):
        marks = [kernel(n, n, n + 0.1, MARK) for n in (10, 15, 20, 25)]
        work = [GraphKernel(*kernel(first, 11, 12)), GraphKernel(*kernel(second, 21, 22))]
        in_setup = GraphKernel(*kernel(17, 17, 18))
        return split_into_calls([*marks, *work, in_setup], [(10, 15), (20, 25)])

    assert [len(call.activities) for call in split(11, 21)] == [1, 1]
    with pytest.raises(Unavailable, match="wrong ids"):
        split(*ids)


@pytest.mark.parametrize(("launch", "wrong"), [(0, True), (25, False), (35, False), (900, True)])
def test_a_watched_graph_launch_must_be_numbered_near_its_time(launch, wrong):
    polls = [Synchronization(1, n, n + 0.1, launch=10 * n) for n in range(1, 7)]
    call = HostCall("cudaGraphLaunch", 3.5, 3.6, launch)
    with pytest.raises(Unavailable, match="wrong ids") if wrong else nullcontext():
        assert live_trace([*polls, call], 0, 7).api_calls == (call,)
