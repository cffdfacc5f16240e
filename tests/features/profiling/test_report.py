"""Folding, verdicts and changes, from profiles that are made by hand."""

import pytest

import truelap
from tests.helpers import words
from truelap.core.estimate import estimate
from truelap.features.profiling.changes.analysis import between_profiles, changes
from truelap.features.profiling.result import Cost, Profile
from truelap.features.profiling.rows import ancestry


def transformer(factors=None, drift=1.0, clock="device", verdict="compute-bound"):
    leaves = {f"h.{i}.{part}": ms for i in range(12) for part, ms in (("attn", 1), ("mlp", 2))}
    times = {"": 0.0}
    for leaf, ms in (leaves | {"head": 3}).items():
        factor = next(
            (f for name, f in (factors or {}).items() if name in ancestry(leaf, False)), 1
        )
        for name in ancestry(leaf, True):
            times[name] = times.get(name, 0) + ms * factor * drift / 1000
    modules = {name: Cost(t, t, host=t, about="Block") for name, t in times.items()}
    return Profile(
        name="gpt",
        clock=clock,
        total=times[""],
        unattributed=0.0,
        step=estimate([times[""]]),
        steps=1,
        verdict=verdict,
        hardware="a GPU",
        modules=modules,
        operators={"aten::mm": modules[""]},
    )


def test_repeated_blocks_are_folded():
    text = words(transformer())
    assert "h.* (12) 36.0 ms" in text
    assert ("h.*.mlp takes 61.5%" in text, len(str(transformer()).splitlines()) < 20) == (
        True,
        True,
    )


def test_an_odd_block_is_shown_and_named_if_it_matters():
    assert "7 4.00 ms 4.00 ms 1.33x as long as the others" in words(transformer({"h.7.mlp": 1.5}))
    assert "* (11)" in words(transformer({"h.7.mlp": 1.5}))
    assert "h.7.mlp takes" in words(transformer({"h.7.mlp": 9}))


@pytest.mark.parametrize("name", ["h.7.attn", "h.3", "head"])
@pytest.mark.parametrize("drift", [1, 1.3])
def test_the_slower_layer_is_the_first_row(name, drift, tmp_path):
    found = changes(transformer(), transformer({name: 1.2}, drift))
    assert [shift.name for shift in found.modules] == [name]
    assert (f"; {name} takes" in words(found), "most modules" in words(found)) == (True, drift != 1)
    found.save(tmp_path / "d.json")
    assert truelap.load(tmp_path / "d.json") == [found]


def test_no_change_and_profiles_that_do_not_pair():
    assert "no module stands out" in words(changes(transformer(), transformer(drift=1.01)))
    with pytest.raises(ValueError, match="device time, and the new one host"):
        changes(transformer(), transformer(clock="host"))
    with pytest.raises(ValueError, match="one to one"):
        between_profiles([transformer()], [])


def test_many_siblings_but_not_all():
    slower = {f"h.{i}": 2 for i in range(5)}
    assert {shift.name for shift in changes(transformer(), transformer(slower)).modules} == {
        *slower
    }
