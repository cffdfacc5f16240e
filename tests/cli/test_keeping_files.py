"""No slip and no failed start costs the user a file, and no file is too large for an answer."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import truelap
from tests.helpers import DATA, run_python, words
from truelap import catalog
from truelap.cli import main, terminal
from truelap.features.training import script as launching

QUICK = ["time", "--budget", "20ms"]
LAPS = "import truelap\nfor i in range({}):\n    with truelap.lap('work'): 1 / ({} - i)"
DIES_IN_A_STEP = """import torch
for x in torch.utils.data.DataLoader(torch.ones(8, 2)):
    torch.nn.Linear(2, 2)(x).sum().backward()
    1 / 0"""
SLOW_TO_EXIT = """import time
class Slow:
    def __del__(self, sleep=time.sleep): sleep(1)
freed_last = Slow()
"""
BAD_DATA = """import torch
class Broken(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, i): return 1 / (torch.utils.data.get_worker_info() is None)
def make(): return torch.utils.data.DataLoader(Broken())"""
RAISES = "def make(): return (lambda x: 1 / 0), (1.0,)\ndef same(x): return x"


def saved(name, kind="bench"):
    return shutil.copyfile(DATA / f"v1-{kind}.json", name)


def contents():
    return {path: path.read_bytes() for path in Path().glob("*.*")}


@pytest.mark.parametrize(
    ("script", "command", "status"),
    [
        ("import nope", ["run", "a.py"], 1),
        ("print('usage: ...')", ["run", "a.py"], 2),
        (LAPS.format(1, 0), ["run", "a.py"], 1),
        (DIES_IN_A_STEP, ["run", "a.py"], 1),
        ("import nope", ["scale", "--ranks", "1", "a.py"], 1),
        (BAD_DATA, ["loader", "--workers", "1", "a.py:make"], 1),
        (RAISES, ["verify", "--reference", "same", "--devices", "cpu", "a.py:make"], 1),
        ("", [*QUICK, "-P", "n=1,2", "n / 0"], 1),
        ("", [*QUICK, "-P", "n=1,2", "if n: raise KeyboardInterrupt"], 130),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
@pytest.mark.slow
def test_a_command_that_measured_nothing_replaces_no_file(script, command, status, capfd):
    Path("a.py").write_text(script)
    Path("r.md").write_text("an earlier report")
    saved("r.json")
    before = contents()
    assert main([command[0], "-o", "r.json", "-o", "r.md", *command[1:]]) == status
    assert contents() == before
    assert "nothing was measured, so r.json, r.md stayed as before" in words(capfd.readouterr().err)


@pytest.mark.parametrize("script", [LAPS.format(1, 0), DIES_IN_A_STEP], ids=["lap", "step"])
@pytest.mark.slow
def test_a_refresh_while_a_failed_script_exits_replaces_no_file(script, monkeypatch):
    monkeypatch.setattr(launching, "_SOONEST_REFRESH", 0)
    monkeypatch.setattr(launching, "_LATEST_REFRESH", 0)
    monkeypatch.setattr(launching, "_PAUSE_PER_COST", 0)
    Path("a.py").write_text(SLOW_TO_EXIT + script)
    saved("r.json")
    before = contents()
    assert (main(["run", "-o", "r.json", "a.py"]), contents()) == (1, before)


@pytest.mark.parametrize(("script", "status"), [(LAPS.format(1, 9), 0), (LAPS.format(9, 3), 1)])
@pytest.mark.slow
def test_a_run_with_a_whole_lap_replaces_the_file(script, status):
    Path("a.py").write_text(script)
    assert main(["run", "-o", saved("r.json"), "a.py"]) == status
    assert list(truelap.load("r.json")[0].laps) == ["work"]


@pytest.mark.slow
def test_a_rank_that_dies_at_the_start_keeps_its_own_file(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    Path("a.py").write_text("import nope")
    saved("r.rank1.json")
    before = contents()
    assert (main(["run", "-o", "r.json", "a.py"]), contents()) == (1, before)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("report -o a.json b.json c.json", "-o would replace a.json"),
        ("report --output a.json b.json", "-o would replace a.json"),
        ("diff -o a.json b.json b.json", "-o would replace a.json"),
        ("report -o config.json b.json", "-o would replace config.json"),
        ("report -o newer.json b.json", "-o would replace newer.json"),
        ("report --github newer.json b.json", "newer.json holds saved results"),
        ("report job.json --rank 1 -o job.json", "job.json is named twice"),
        ("run -o config.json a.py --config config.json", "config.json is named twice"),
        ("run --github config.json -m a --config=./config.json", "config.json is named twice"),
        ("scale --ranks 1 -o config.json a.py config.json", "config.json is named twice"),
    ],
)
def test_an_input_is_not_overwritten(command, cause, capsys):
    for name, kind in {"a": "cold", "b": "bench", "c": "sweep", "job": "job"}.items():
        saved(f"{name}.json", kind)
    Path("config.json").write_text('{"lr": 0.1}')
    Path("newer.json").write_text('{"schema_version": 99}')
    Path("a.py").touch()
    before = contents()
    assert (main(command.split()), contents()) == (2, before)
    assert cause in words(capsys.readouterr().err)


@pytest.mark.parametrize(
    "command",
    [
        "report -o out.json b.json job.json",
        "report -o out.md b.json",
        "report -o b.json b.json job.json",
        "report job.json -o b.json",
        "diff -o out.json b.json b.json",
    ],
)
def test_a_command_that_loses_nothing_by_accident_can_be_repeated(command):
    saved("b.json")
    saved("job.json", "job")
    assert [main(command.split()) for _ in range(2)] == [0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.slow
def test_a_file_too_large_for_memory_exits_2():
    document = json.loads((DATA / "v1-bench.json").read_text())
    document["results"][0]["wall"]["samples"] = [0.5] * 3_000_000  # 15 MB, and 100 MB once parsed
    Path("huge.json").write_text(json.dumps(document))
    printed = run_python(f"""
        import psutil, resource, sys
        from truelap.cli import main
        small, sys.stderr = {str(DATA / "v1-bench.json")!r}, sys.stdout
        assert main(["diff", small, small]) == 0
        limit = psutil.Process().memory_info().vms + (60 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        assert main(["diff", small, "huge.json"]) == main(["report", "huge.json"]) == 2
    """)
    assert printed.count("truelap: cannot read huge.json: it is too large for memory\n") == 2


@pytest.mark.parametrize(("owner", "name"), [(catalog, "decode"), (terminal.Screen, "show")])
def test_memory_that_runs_out_after_parsing_exits_2(owner, name, monkeypatch, capsys):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(owner, name, exhausted)
    assert main(["diff", saved("a.json"), "a.json"]) == 2
    assert "too large for memory" in capsys.readouterr().err
