import json
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest

import truelap
from tests.helpers import DATA
from truelap.features.training.result import Rank
from truelap.results.export import to_perfetto
from truelap.trace.timeline import Timeline, Track

*_, OVERLAP = truelap.load(DATA / "v1-bench-timeline.json")
(RUN,) = truelap.load(DATA / "v1-run-timeline.json")


def tracks(*results):
    """Slices by process and track. No two on one thread may overlap."""
    events = json.loads(to_perfetto(results))["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if "name" in e.get("args", ())}
    threads, found = defaultdict(list), defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        threads[event["pid"], event["tid"]].append(event)
    for (process, thread), slices in threads.items():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(slices))
        found[names[process, 0], names[process, thread]] += slices
    return found


def test_a_call_has_the_host_and_each_stream_in_microseconds():
    found = tracks(OVERLAP)
    expected = ["host", "host waits", "cuda:0 stream 7", "cuda:0 stream 34"]
    assert list(found) == [("overlap", track) for track in expected]
    assert sum(map(len, list(found.values())[2:])) == sum(k.count for k in OVERLAP.kernels)
    copy = max(found["overlap", expected[3]], key=lambda event: event["dur"])
    assert copy["name"] == OVERLAP.kernels[0].name
    assert copy["dur"] == pytest.approx(1e6 * OVERLAP.kernels[0].time, rel=0.1)


def test_ranks_are_processes_on_one_clock():
    later = replace(RUN.timeline, began=RUN.timeline.began + 0.25)
    found = tracks(
        replace(RUN, name="job", rank=Rank(0, 2, "j", "n")),
        replace(RUN, name="job", rank=Rank(1, 2, "j", "n"), timeline=later),
        replace(RUN, name="alone", timeline=later),
    )
    starts = [found[name, "steps"][0]["ts"] for name in ("job, rank 0", "job, rank 1", "alone")]
    assert starts == [0, 250_000, 0]
    assert {"data", "forward", "backward"} < {event["name"] for event in found["alone", "host"]}


def test_spans_that_overlap_are_all_kept():
    track = Track("laps", (0.0, 1.0, 1.5), (2.0, 2.0, 0.1), (0, 0, 0), ("a",))
    (slices,) = tracks(replace(RUN, timeline=Timeline((track,), ""))).values()
    assert [event["dur"] for event in slices] == [2e6, 2e6, 1e5]


def test_what_has_no_timeline_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no timeline"):
        truelap.load(DATA / "v1-cold.json")[0].save(tmp_path / "t.json", format="perfetto")
    assert not list(tmp_path.iterdir())
