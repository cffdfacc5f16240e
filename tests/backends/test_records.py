"""Buffers recorded on a real GPU by tests/gpu/record.py, which lists the four calls in them."""

import base64
import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tests.helpers import DATA
from truelap.backends.backend import Unavailable
from truelap.backends.cuda import records
from truelap.backends.cuda.kernels import MARK, SPIN
from truelap.backends.cuda.records import ApiCall, Wait, Work, parse, split_into_calls
from truelap.core.stats.spans import union_length


def recorded(version="13.0"):
    saved = json.loads((DATA / f"activity-cupti-{version}.json").read_text())
    records = [
        parse(zlib.decompress(base64.b64decode(content)), at, lambda a: saved["names"][str(a)])
        for content, offsets in saved["buffers"]
        for at in offsets
    ]
    return records, saved["on_host"], saved["tick"], "{} {}".format


@pytest.mark.parametrize("version", ["12.8", "13.0", "13.5"])
def test_real_buffers(version):
    single, overlapping, memory, empty = calls = split_into_calls(*recorded(version))
    (spin,) = single.activities
    assert (spin.kind, spin.name, spin.device) == ("kernel", SPIN, "cuda:0")
    assert (spin.blocks, spin.threads) == (1, 1)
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
    records, on_host, tick, name = recorded()
    expected = split_into_calls(records, on_host, tick, name)
    shuffler.shuffle(records)
    for got, wanted in zip(split_into_calls(records, on_host, tick, name), expected, strict=True):
        assert (set(got.activities), got.waits) == (set(wanted.activities), wanted.waits)


def test_ticks_are_scaled():
    records, on_host, tick, name = recorded()
    (spin,) = split_into_calls(records, on_host, tick / 2, name)[0].activities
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
    records, on_host, tick, name = recorded()
    damaged = [damage(r) if isinstance(r, Work) else r for r in records]
    with pytest.raises(Unavailable):
        split_into_calls(filter(None, damaged), on_host, tick, name)


@pytest.mark.parametrize(
    ("kind", "length", "waits"), [(1, 3_000, 0), (1, 90_000, 1), (2, 90_000, 0), (4, 3_000, 1)]
)
def test_polls_and_waits_between_streams_do_not_block_the_host(kind, length, waits):
    marks = [Work("kernel", MARK, 1, 2, 0, 7, launch) for launch in (1, 2)]
    (call,) = split_into_calls([*marks, Wait(kind, 10, 10 + length)], [(0, 10**6)], 1e-9, max)
    assert len(call.waits) == waits


def test_api_calls_belong_to_a_call_only_until_it_returns():
    marks = [Work("kernel", MARK, 1, 2, 0, 7, launch) for launch in range(1, 5)]
    made = [ApiCall(5, start, start) for start in (5, 15, 25, 35, 45)]
    calls = split_into_calls([*marks, *made], [(10, 20), (30, 40)], 1e-9, "{} {}".format)
    assert [call.api_calls for call in calls] == [("5 15",), ("5 35",)]


@given(st.integers(0, 60), st.binary(min_size=108, max_size=108))
def test_any_record_parses_or_is_skipped(kind, body):
    record = parse(kind.to_bytes(4, "little") + body, 0, hex)
    assert (record is not None) == (kind in (1, 2, 4, 5, 10, 22, 38))


def test_live_work_is_dated_by_the_last_poll_before_its_launch():
    def kernel(launch, start):
        return records.Work("kernel", "k", start, start and start + 5, 0, 7, launch)

    polls = [Wait(1, 100, 101, launch=10), Wait(1, 200, 201, launch=20)]
    work = [kernel(5, 800), kernel(11, 900), kernel(21, 950), kernel(22, 0)]
    calls = [
        records.ApiCall(records.RUNTIME, function, 300, 300 + length, thread=9)
        for function, length in ((41, 5), (41, 500), (131, 2), (211, 900))
    ]
    trace = records.live_trace([*work, *calls, *polls], lambda microseconds: microseconds / 1e6)
    dated = [(round(1e6 * at), round(1e6 * (a.end - a.start))) for at, a in trace.work]
    assert dated == [(100, 5), (200, 5), (200, 0)]
    assert trace.waits == [(300e-6, 800e-6, 9), (300e-6, 302e-6, 9)]
