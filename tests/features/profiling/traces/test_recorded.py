"""Profiles of the traces that `tests/gpu/record_traces.py` recorded on an H100."""

import gzip
import json
import re
import shutil
from dataclasses import replace

import pytest
from pytest import approx

import truelap
from tests.helpers import DATA, run_python, words
from truelap.cli import main
from truelap.features.profiling.changes.analysis import changes
from truelap.trace.exported import traced_steps

TRACES = DATA / "traces"
LIVE = json.loads(gzip.decompress((TRACES / "training.json.gz").read_bytes()))["live profile"]
NAMES = {"": "", "0": "Block_0", "1": "Block_1", "2": "Linear"}
NAMES |= {f"{n}.norm": f"Block_{n}.LayerNorm" for n in "01"}
NAMES |= {f"{n}.linear": f"Block_{n}.Linear" for n in "01"}


def read(name):
    return truelap.read_trace(TRACES / f"{name}.json.gz")


def test_each_module_agrees_with_the_live_profile_forward_and_backward():
    """The second block is checkpointed."""
    found = read("training")
    assert (set(found.modules), found.total) == (set(NAMES.values()), approx(LIVE["total"], 0.01))
    for name, (forward, backward, _) in LIVE["modules"].items():
        cost = found.modules[NAMES[name]]
        assert (cost.forward, cost.backward) == approx((forward, backward), 0.03, 2e-6)
        assert cost.calls == 1
    for name, (forward, backward, _) in LIVE["parts"].items():
        assert found.parts[name].time == approx(forward + backward, 0.03, 2e-6)


@pytest.mark.parametrize("path", sorted(TRACES.iterdir()), ids=lambda path: path.name)
def test_the_parts_add_up_and_the_result_is_saved_whole(path, tmp_path):
    found = truelap.read_trace(path)
    for table in (found.operators, found.kernels, found.phases):
        assert sum(cost.time for cost in table.values()) == approx(found.total)
    assert (found.total + found.idle, found.unattributed) == (approx(found.step.mean, 0.01), 0)
    for ending in ("json", "html", "md", "csv"):
        found.save(tmp_path / f"saved.{ending}")
    found.save(tmp_path / "timeline.json", format="perfetto")
    assert truelap.load(tmp_path / "saved.json") == [found]


def test_phases_need_no_stacks():
    plain, full = read("no-stacks"), read("training")
    for phase in ("forward", "backward", "optimizer"):
        assert plain.phases[phase].time == approx(full.phases[phase].time, 0.03)
    assert plain.laps["forward pass"].time == approx(plain.phases["forward"].time, 0.001)
    assert (plain.modules, plain.steps) == ({}, 2)


@pytest.mark.parametrize(
    ("name", "verdict", "options"),
    [
        ("training", "compute-bound", []),
        ("no-stacks", "compute-bound", ["with_stack=True", "record_shapes=True"]),
        ("gpu-only", "device-bound", ["schedule", "ProfilerActivity.CPU"]),
        ("no-steps", "device-bound", ["schedule", "with_stack=True", "record_shapes=True"]),
        ("synchronizing", "sync-bound", ["with_stack=True", "record_shapes=True"]),
        ("graph", "device-bound", ["with_stack=True"]),
    ],
)
def test_the_verdict_and_the_options_that_would_record_more(name, verdict, options):
    found = read(name)
    named = re.findall(r"\w+=True|schedule|ProfilerActivity\.\w+", " ".join(found.methods.values()))
    assert (found.verdict, named) == (verdict, options)
    assert all(option in words(found) for option in options)


def test_a_step_lasts_until_its_work_is_done_though_the_host_runs_ahead():
    found = read("graph")
    assert found.step.samples == approx([found.operators["CUDA graph"].time] * 2, 0.01)


def test_a_limit_follows_from_the_launch():
    found = read("no-steps")
    (kernel,) = found.limits["aten::_softmax"]
    assert (kernel.limit, kernel.blocks, kernel.local_bytes) == ("few-blocks", 4, None)
    assert "too few blocks" in words(found)


def test_shapes_and_functions():
    found = read("training")
    assert found.shapes["aten::addmm float32 2048, 4096x2048, 2048x2048"].calls == 3
    assert [cost.about for cost in found.lines.values()][:2] == ["def inner", "def train"]


@pytest.mark.parametrize("name", ["training", "gpu-only", "synchronizing"])
def test_a_long_step_is_added_up_in_pieces_with_the_same_result(name, monkeypatch):
    whole = read(name)
    monkeypatch.setattr(traced_steps, "_AT_A_TIME", 7)
    cut = read(name)
    for table in ("modules", "operators", "phases"):
        for row, cost in getattr(whole, table).items():
            other = getattr(cut, table)[row]
            assert (other.time, other.idle) == approx((cost.time, cost.idle), abs=1e-9)
            assert other.host + other.wait == approx(cost.host + cost.wait, abs=1e-9)


def test_the_command_takes_options_after_a_trace_and_diff_takes_its_results(tmp_path, capsys):
    for side, name in (("old", "training"), ("new", "no-stacks")):
        trace, saved = TRACES / f"{name}.json.gz", tmp_path / f"{side}.json"
        assert main(["profile", str(trace), "-o", str(saved), "--name", side]) == 0
        assert capsys.readouterr().out.startswith(f"{side}  NVIDIA H100")
    assert main(["diff", str(tmp_path / "old.json"), str(tmp_path / "new.json")]) == 0
    said = words(capsys.readouterr().out)  # only one side has modules
    assert ("GPU time went from 5.89 ms to 5.85 ms" in said, "Block" in said) == (True, False)


def test_diff_refuses_what_cannot_be_compared(tmp_path):
    packed = (TRACES / "no-stacks.json.gz").read_bytes()
    (tmp_path / "cut").write_bytes(packed[:-4000])
    with pytest.raises(ValueError, match="cut short"):
        changes(read("no-stacks"), truelap.read_trace(tmp_path / "cut"))
    with pytest.raises(ValueError, match="marks no steps"):
        changes(read("no-stacks"), read("gpu-only"))
    assert main(["profile", str(tmp_path / "cut")]) == 0  # and not run as a script


@pytest.mark.parametrize("given", ["a.json", "b.json.gz", "packed"])
def test_report_points_to_profile(given, tmp_path, capsys):
    (tmp_path / "packed").mkdir()
    for folder in (tmp_path, tmp_path / "packed"):
        shutil.copy(TRACES / "graph.json.gz", folder / "b.json.gz")
    (tmp_path / "a.json").write_bytes(gzip.decompress((tmp_path / "b.json.gz").read_bytes()))
    assert main(["report", str(tmp_path / given)]) == 2
    assert "`truelap profile` reads those" in words(capsys.readouterr().err)


def test_a_saved_result_is_no_trace_whatever_its_rows_are_called(tmp_path):
    found = read("graph")
    found = replace(found, laps={"deviceProperties": found.operators["CUDA graph"]})
    found.save(tmp_path / "saved.json")
    assert truelap.load(tmp_path / "saved.json") == [found]


def test_no_output_replaces_a_trace(tmp_path, capsys):
    content = gzip.decompress((TRACES / "graph.json.gz").read_bytes())
    (tmp_path / "a.json").write_bytes(content)
    assert main(["profile", str(tmp_path), "-o", str(tmp_path / "a.json")]) == 2
    assert (tmp_path / "a.json").read_bytes() == content


@pytest.mark.slow
def test_it_needs_no_pytorch():
    run_python(f"""
        import sys
        sys.modules["torch"] = None
        from truelap.cli import main
        assert main(["profile", {str(TRACES / "training.json.gz")!r}]) == 0
    """)
