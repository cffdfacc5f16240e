import itertools
import json
import random
from dataclasses import replace

import pytest

import truelap
from tests.helpers import DATA, words
from truelap.core.checks import name_of
from truelap.core.estimate import estimate
from truelap.features.regression.analysis import diff
from truelap.results.benchmarks import to_bencher

MATMUL, _, LAUNCHES = truelap.load(DATA / "v1-bench.json")
PROCESSES = itertools.count()


def timing(seconds, like=LAUNCHES, **changes):
    environment = like.environment | {"process": str(next(PROCESSES))}
    wall = estimate([seconds * (1 + i % 3 / 1000) for i in range(20)])
    return replace(like, **{"wall": wall, "environment": environment, **changes})


def status(old, new, **options):
    sides = [{"file": [t if hasattr(t, "wall") else timing(t) for t in s]} for s in (old, new)]
    return diff(*sides, **{"fail_above": 0.05, **options}).rows[0].status


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([1], [2], "regressed"),
        ([1], [1.1], "inconclusive"),
        ([1], [1.01], "unchanged"),
        ([1], [0.5], "improved"),
        ([1, 1.01, 0.99], [1.1, 1.11, 1.09], "regressed"),
        ([1, 1.01, 0.99], [0.9, 0.91, 0.89], "improved"),
        ([1, 1.001, 0.999], [1.03, 1.031, 1.029], "unchanged"),
        ([1, 1.2, 0.8], [1.1, 1.3, 0.9], "inconclusive"),
        ([1, 1.01, 0.99, 1, 1], [1.1], "regressed"),
    ],
)
def test_statuses(old, new, expected):
    assert status(old, new) == expected


def test_the_limit_holds_for_a_clear_regression_too():
    assert status([1], [1.5], fail_above=0.6) == "unchanged"


def test_copies_of_one_process_are_one_process():
    old, new = timing(1), timing(1.1)
    (row,) = diff({f: [old] for f in "abc"}, {f: [new] for f in "abc"}, 0.05).rows
    assert (row.status, row.old_processes, row.note[:12]) == ("inconclusive", 1, "looks slower")


def test_a_host_that_slowed_is_not_the_codes_fault():
    def on(paces, factor):
        return [
            timing(factor * pace * (1 + i / 500), host_pace=pace) for i, pace in enumerate(paces)
        ]

    assert status(on([1], 1), on([2], 1)) == "inconclusive"
    assert status(on([1], 1), on([2], 2)) == "regressed"
    assert status(on([1, 1, 1, 2], 1), on([2, 2, 2, 1], 1)) == "unchanged"
    assert status(on([2, 2, 2, 1], 1), on([1, 1, 1, 2], 1.1)) == "regressed"


@pytest.mark.slow
def test_many_benchmarks_raise_no_more_false_alarms():
    noise = random.Random(0)

    def side():
        return {"f": [timing(noise.gauss(1, 0.05), name=str(n)) for n in list(range(50)) * 5]}

    assert sum(not diff(side(), side(), 0.05).ok for _ in range(20)) <= 1


def test_device_time_judges_code_that_the_gpu_paces():
    assert status([timing(1, MATMUL)], [timing(2, MATMUL)]) == "unchanged"
    assert status([timing(1, MATMUL)], [timing(2, MATMUL)], clock="wall") == "regressed"
    assert status([timing(1, MATMUL)], [timing(2, MATMUL, verdict="host-bound")]) == "regressed"


def test_other_hardware_and_missing_are_not_regressions():
    old = [timing(1, name="a"), timing(1, name="gone"), timing(1, name="c")]
    other_cpu = LAUNCHES.environment | {"cpu": "Other"}
    new = [timing(9, name="a", hardware="Other"), timing(9, name="c", environment=other_cpu)]
    result = diff({"old": old}, {"new": new}, 0.05)
    statuses = {row.name: row.status for row in result.rows}
    assert statuses == {"gone": "missing", "a": "other-hardware", "c": "other-hardware"}
    assert result.ok
    assert "Nothing could be compared" in str(result)


def test_nothing_in_common_or_one_name_twice():
    with pytest.raises(ValueError, match=r"no benchmark in common.*'a'.*'b'"):
        status([timing(1, name="a")], [timing(1, name="b")])
    with pytest.raises(ValueError, match="two results named"):
        status([LAUNCHES, replace(MATMUL, name=LAUNCHES.name)], [1])


def test_exports_keep_unlike_machines_apart():
    runs = [timing(1, hardware="A"), timing(1.2, hardware="A"), timing(3, hardware="B")]
    series = {name: s["latency"]["value"] for name, s in json.loads(to_bencher(runs)).items()}
    assert list(series.values()) == pytest.approx([1.1e9, 3e9], rel=0.01)
    assert [name.split(" on ")[-1][0] for name in series] == ["A", "B"]
    assert list(json.loads(to_bencher(runs[:2]))) == [LAUNCHES.name]


def test_a_fitted_change_is_marked_once_the_columns_give_another():
    shown = diff({"a": [timing(1)]}, {"b": [timing(1.62)]}, 0.05)
    fitted = replace(shown, rows=(replace(shown.rows[0], ratio=1.57),))
    assert ("*from all" in str(shown), "*from all" in str(fitted)) == (False, True)


def gate(old, new):
    sides = ({"f": [timing(t, name=name) for name, t in side.items()]} for side in (old, new))
    return {row.name: (row.status, row.note) for row in diff(*sides, 0.05).rows}


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ("<lambda>", name_of(lambda: "ij->j" > "a")),
        ("<lambda>", "<lambda at <stdin>:3>"),
        ("<lambda: f(x)>", "<lambda: g(x)>"),
        ("<lambda> (cold cache)", "<lambda: f(x)> (cold cache)"),
        ("f vs <lambda>: f", "f vs <lambda: 1>: f"),
        ("f vs <lambda>: <lambda>", "f vs <lambda: 1>: <lambda: 1>"),
        ("<lambda>: n=1", "<lambda n: f>: n=1"),
        ("n * 2: n=1000.0", "n * 2: n=1000"),
    ],
)
def test_a_name_that_changed_by_itself_still_gates(then, now):
    assert gate({then: 1, "b": 1}, {now: 2, "b": 1}) == {
        now: ("regressed", f"was {then}"),
        "b": ("unchanged", ""),
    }


def test_lambdas_are_paired_only_if_there_is_no_doubt():
    a, b, c = (f"<lambda: {name}()>" for name in "abc")
    assert gate({a: 1, b: 1}, {a: 1, c: 2})[c] == ("regressed", f"was {b}")
    assert gate({a: 1, "f": 1}, {b: 2, c: 2, "f": 1})[a][0] == "missing"
    with pytest.raises(ValueError, match=r"'<lambda>' could be '<lambda: a.*' or '<lambda: b"):
        gate({"<lambda>": 1, "f": 1}, {a: 1, b: 2, "f": 1})


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [([1], [1.087], "too few processes"), ([1, 1.008], [1.087, 1.095], "only 1% false alarms")],
)
def test_a_slowdown_that_passes_has_its_reason_in_the_verdict(old, new, reason):
    others = [replace(timing(1 + i / 1000), name=f"other {n}") for n in range(9) for i in old]
    sides = [{"file": [*map(timing, side), *others]} for side in (old, new)]
    last = words(diff(*sides, 0.05)).partition("No regression shown")[2]
    assert ("looks 8.7% slower, but" in last, reason in last) == (True, True), last
