"""Programs and files that were made for a release keep working in every later one."""

import csv
import json
import sys
from pathlib import Path

import pytest

import truelap
from tests.helpers import DATA
from tests.released import surface
from truelap.cli import main

RELEASED = json.loads(surface.RECORDED.read_text())
each_saved_file = pytest.mark.parametrize("path", surface.SAVED_FILES, ids=lambda path: path.stem)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_signature_only_gains_optional_parameters(name):
    old, new = RELEASED["signatures"][name], surface.signature(getattr(truelap, name))
    by_position = [parameter for parameter in old if parameter.startswith("POSITIONAL")]
    assert new[: len(by_position)] == by_position
    assert set(old) <= set(new)
    assert all("=" in parameter for parameter in set(new) - set(old))
    assert name in truelap.__all__


def test_results_keep_their_attributes():
    now = surface.attributes()
    lost = {
        path: set(names.split()) - set(now.get(path, "").split())
        for path, names in RELEASED["attributes"].items()
    }
    assert {path: names for path, names in lost.items() if names} == {}


def test_commands_keep_their_flags():
    now = surface.flags()
    assert {flag: now.get(flag) for flag in RELEASED["flags"]} == RELEASED["flags"]
    assert [flag for flag in now.keys() - RELEASED["flags"].keys() if "required" in now[flag]] == []


def test_the_exported_records_can_be_hashed_and_compared():
    finding = truelap.Finding("throttled", "Hot.", "Wait.")
    assert {finding} == {truelap.Finding(code="throttled", message="Hot.", remedy="Wait.")}
    explained = truelap.load(DATA / "v1-bench-explained.json")
    assert len({part for t in explained for part in (t.wall, *t.kernels, *t.findings)}) > 3


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["time", "1", "--budget", "10ms"], 0),
        (["time", "1 / 0"], 1),
        (["time", "1", "2", "--budget", "50ms"], 1),
        (["time", "1 +"], 2),
        (["time", "raise KeyboardInterrupt"], 130),
        (["cold", "1 / 0"], 1),
        (["run", "exits.py"], 7),
        (["run", "absent.py"], 2),
        (["verify", "absent.py:make"], 2),
        (["loader", "absent.py:make"], 2),
        (["scale", "--ranks", "0", "exits.py"], 2),
        (["report", DATA / "v1-compare.json"], 0),
        (["report", "exits.py"], 2),
        (["diff", DATA / "v1-bench.json", DATA / "v1-bench.json"], 0),
        (["diff", "fast.json", DATA / "v1-cold.json"], 1),
        ([], 2),
    ],
    ids=str,
)
def test_exit_codes(arguments, status):
    Path("exits.py").write_text("raise SystemExit(7)")
    fast = json.loads((DATA / "v1-cold.json").read_text())
    fast["results"][0]["calls"][0]["time"] /= 10
    Path("fast.json").write_text(json.dumps(fast))
    assert main(list(map(str, arguments))) == status


@each_saved_file
def test_a_saved_file_loads_whole_and_saves_again(path):
    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return all(within(*pair) for pair in zip(old, new, strict=True))
        return old == new

    truelap.save(results := truelap.load(path), "again.json")
    assert within(json.loads(path.read_text()), json.loads(Path("again.json").read_text()))
    assert truelap.load("again.json") == results


@each_saved_file
def test_a_saved_file_is_shown_in_each_form(path):
    results = truelap.load(path)
    for name in ("report.md", "report.html"):
        truelap.save(results, name)
        assert all(f.code in Path(name).read_text() for r in results for f in r.findings)
    assert all(str(result).endswith(".") for result in results)


@each_saved_file
def test_exports_for_other_programs_are_as_released(path):
    """The files in tests/data/exports were written by the first release that had the kind."""

    def without_prose(file):
        return [row | {"method": ""} for row in csv.DictReader(file.read_text().splitlines())]

    def events(file):
        every = json.loads(file.read_text())["traceEvents"]
        ends = [event["ts"] + event["dur"] for event in every if event["ph"] == "X"]
        tracks = [e["args"]["name"] for e in every if e["ph"] == "M" and "name" in e["args"]]
        return [len(ends), round(sum(ends)), tracks]

    results, exported = truelap.load(path), {}
    truelap.save(results, "table.csv")
    released = DATA / "exports" / path.name
    assert without_prose(Path("table.csv")) == without_prose(released.with_suffix(".csv"))
    for tool in ("github", "bencher", "perfetto"):
        try:
            truelap.save(results, file := Path("export.json"), format=tool)
        except ValueError:
            continue
        exported[tool] = events(file) if tool == "perfetto" else json.loads(file.read_text())
    assert exported == json.loads(released.read_text())
