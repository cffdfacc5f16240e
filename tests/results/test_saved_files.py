import dataclasses
import json
import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truelap
from tests.helpers import DATA
from truelap.catalog import KINDS, from_json
from truelap.features.regression.analysis import diff
from truelap.results.export import to_csv, to_html, to_json, to_markdown, to_perfetto

SAVED = (DATA / "v1-bench.json").read_bytes()


def test_every_kind_has_a_real_file():
    assert {result.kind for path in DATA.glob("v*.json") for result in truelap.load(path)} == {
        *KINDS
    }


def test_a_real_file_reads_as_it_was_measured():
    matmul, _, small_layers = from_json(SAVED)
    assert matmul.hardware.startswith("NVIDIA")
    assert matmul.device.low <= matmul.device.median < matmul.wall.median
    assert sum(kernel.count for kernel in small_layers.kernels) == 150
    assert small_layers.environment["packages"]["torch"].startswith("2.11")


def test_round_trip_keeps_each_results_own_environment(gpu, tmp_path):
    fresh = truelap.bench(lambda: gpu.launch(1e-3, stream=2), name="é\udc80")
    results = [fresh, *from_json(SAVED)]
    truelap.save(results, tmp_path / "all.json")
    assert truelap.load(tmp_path / "all.json") == results


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(encoding):
    text = json.dumps(json.loads(SAVED), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert from_json(text.encode(encoding)) == from_json(SAVED)


def edited(**changes):
    document = json.loads(SAVED)
    document["results"][0].update(changes)
    return json.dumps(document).encode()


def test_unknown_fields_are_ignored():
    assert from_json(edited(from_a_later_release=1)) == from_json(SAVED)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "empty"),
        (SAVED[:500], "cut short"),
        (b"name,clock\n", "not JSON"),
        (b"\x80\x04\x95\xff", "not text"),
        (b'{"benchmarks": []}', "not truelap's"),
        (b'{"machine_info": {}, "benchmarks": []}', "pytest-benchmark's"),
        (SAVED.decode().encode("utf-16")[:501], "cut short"),
        (edited(environment={"a": json.loads("[" * 40 + "]" * 40)}), "more than 32 levels"),
        (edited(rank=10**30), "too large"),
        (edited(environment={"a": 7.5}).replace(b"7.5}", b"1e999}"), "finite"),
        (b'{"schema_version": 99}', "upgrade truelap"),
        (b'{"schema_version": "1"}', "whole number"),
        (b'{"schema_version": 1}', "results should be a list"),
        (b"[" * 200_000, "nested"),
        (edited(first_call=float("nan")), "NaN"),
        (edited(first_call=10**400), r"results\[0\].first_call"),
        (edited(wall={"median": 1}), r"results\[0\].wall.mean is missing"),
        (edited(kind="future"), "newer truelap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.json: .*{cause}"):
        truelap.load(tmp_path / "bad.json")


def test_a_file_beyond_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(1 << 40)  # a hole, which takes no room
    with pytest.raises(ValueError, match="larger than 1 GiB"):
        truelap.load(tmp_path / "huge.json")


@given(st.integers(0, len(SAVED)), st.integers(0, 50), st.binary(max_size=8))
def test_any_bytes_load_or_are_refused(at, lost, junk):
    with suppress(ValueError):
        assert all(map(str, from_json(SAVED[:at] + junk + SAVED[at + lost :])))


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
values = st.sampled_from([0, None, [], {}, -1, 5e-324, 1e308, 2**63]) | st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)


@pytest.mark.parametrize("path", sorted(DATA.glob("v*.json")), ids=lambda path: path.name)
@given(st.data())
@pytest.mark.slow
def test_a_damaged_file_is_refused_or_can_be_shown(path, data):
    document = json.loads(path.read_text())
    del document["results"][1:]
    holder, key = document["results"], 0
    while isinstance(holder[key], (dict, list)) and holder[key] and data.draw(st.integers(0, 4)):
        holder = holder[key]
        key = data.draw(st.sampled_from([*holder] if isinstance(holder, dict) else [0]))
    holder[key] = data.draw(values)
    try:
        results = from_json(json.dumps(document).encode())
    except ValueError:
        return
    assert all((str(results), to_csv(results), to_json(results), to_markdown(results)))
    assert to_html(results)
    with suppress(ValueError):
        assert to_perfetto(results)
    with suppress(ValueError):
        assert str(diff({"old": truelap.load(path)}, {"new": results}, 0.05))


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    target = tmp_path / "out.json"
    target.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        truelap.save(from_json(SAVED), target)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.json", "old")]


def test_saving_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "real.json", tmp_path / "link.JSON"
    target.touch(mode=0o600)
    link.symlink_to(target)
    from_json(SAVED)[0].save(link)
    assert link.is_symlink()
    assert (len(truelap.load(target)), target.stat().st_mode & 0o777) == (1, 0o600)


def test_results_are_frozen_and_only_they_are_saved(tmp_path):
    with pytest.raises(dataclasses.FrozenInstanceError):
        from_json(SAVED)[0].name = "other"
    with pytest.raises(TypeError, match="not float"):
        truelap.save(0.5, tmp_path / "out.json")
