"""A folder with a trace from each rank."""

import subprocess
import sys

import pytest
from pytest import approx

import truelap
from tests.features.profiling.traces.planted import ALL_REDUCE, Planted
from tests.features.profiling.traces.test_planted_times import LOADER
from tests.helpers import codes, words
from truelap.cli import main


def job(folder, loading, steps=range(4), zeros=None, overlapped=False, name="rank"):
    """Each rank loads for its own time, computes for 10 ms, and then joins a 1 ms all-reduce."""
    for rank in range(len(loading(0))):
        trace, at = Planted(rank, len(loading(0)), (zeros or {}).get(rank, 10**6)), 0
        for step in steps:
            own, latest = loading(step)[rank], max(loading(step))
            trace.step(step, at, latest + 11_000).add("user_annotation", LOADER, at, own)
            work = 10_000 + (latest - own + 1000 if overlapped else 0)
            trace.operator("aten::mm", at + own, 50).launch(at + own + 1, at + own + 5, work - 5)
            length = latest - own + 1000
            trace.launch(at + own + 60, at + own + 10_000, length, ALL_REDUCE, stream=9)
            at += latest + 11_000
        trace.write(folder / f"{name}{rank}.json")
    return folder


def test_the_late_rank_its_phase_and_waiting_apart_from_transfer(tmp_path):
    found = truelap.read_trace(job(tmp_path, lambda step: [100, 100, 4100, 100]))
    assert (found.straggler, found.straggler_phase) == (2, "data")
    own = found.communication
    assert (own.transfer, own.waiting, own.exposed) == approx((1e-3, 3e-3, 4e-3))
    assert [(each.last_at, round(each.waiting * 1e3)) for each in found.ranks][1:3] == [
        (0, 4),
        (4, 0),
    ]
    assert words(found).endswith("as the others wait for rank 2, which is slow in data.")
    found.save(tmp_path / "saved.json")
    assert truelap.load(tmp_path / "saved.json") == [found]


@pytest.mark.parametrize(
    "loading",
    [
        lambda step: [100, 130, 90],
        lambda step: [100 + 4000 * (rank == step % 3) for rank in range(3)],  # they take turns
        lambda step: [100, 100, 100 + 9000 * (step == 0)],  # its profiler starts late
    ],
)
def test_no_rank_is_blamed_that_is_not_late_as_a_rule(tmp_path, loading):
    found = truelap.read_trace(job(tmp_path, loading, range(6)))
    assert (found.straggler, codes(found)) == (None, set())


def test_waiting_that_other_work_hides_makes_no_straggler(tmp_path):
    found = truelap.read_trace(job(tmp_path, lambda step: [100, 4100], overlapped=True))
    assert (found.straggler, found.communication.waiting) == (None, approx(2e-3))


def test_one_step_names_a_straggler_with_a_caution(tmp_path):
    found = truelap.read_trace(job(tmp_path, lambda step: [100, 4100], steps=[10]))
    assert (found.straggler, "the profiler's own start" in words(found)) == (1, True)


def test_the_clocks_of_nodes_need_not_agree(tmp_path):
    folder = job(tmp_path, lambda step: [100, 4100], zeros={1: 90 * 10**6})
    assert truelap.read_trace(folder).straggler == 1


def test_collectives_are_matched_within_their_groups(tmp_path):
    for rank, length in enumerate((500, 500, 3000, 3000)):
        trace = Planted(rank, 4).step(0, 0, 9000).operator("aten::mm", 0, 9)
        group = {"Process Group Name": str(rank // 2)}
        trace.launch(1, 10, length, ALL_REDUCE, **group).write(tmp_path / f"{rank}.json")
    found = truelap.read_trace(tmp_path)
    assert (found.communication.waiting, found.straggler) == (approx(0), None)


def test_missing_ranks_and_other_files_are_named(tmp_path):
    job(tmp_path, lambda step: [100] * 5)
    (tmp_path / "rank3.json").unlink()
    (tmp_path / "rank4.json").write_text("")
    (tmp_path / "config.json").write_text('{"rate": 1}')
    found = truelap.read_trace(tmp_path)
    assert (found.findings[0].evidence["ranks"], found.traces) == ([3, 4], 3)
    assert "config.json, as it is JSON, but not torch.profiler's" in words(found)


def test_a_verdict_allows_for_missing_ranks(tmp_path):
    job(tmp_path, lambda step: [100, 4100, 9000])
    (tmp_path / "rank2.json").unlink()
    assert words(truelap.read_trace(tmp_path)).endswith("unless a missing rank is later.")


def test_a_schedule_that_repeats_leaves_several_files_for_a_rank(tmp_path):
    for cycle in range(2):
        steps, zeros = range(10 * cycle, 10 * cycle + 3), dict.fromkeys((0, 1), 10**6 * (cycle + 1))
        job(tmp_path, lambda step: [100, 4100], steps, zeros, name=f"cycle{cycle}-")
    found = truelap.read_trace(tmp_path)
    assert (found.steps, found.traces, found.straggler) == (6, 4, 1)
    (tmp_path / "cycle1-0.json").unlink()
    assert "only 3 steps of theirs can be compared" in words(truelap.read_trace(tmp_path))


@pytest.mark.parametrize(
    ("size", "kept", "cause"),
    [
        (2, "other1.json", "both are rank 1"),
        (3, "other2.json", "they have 2 and 3 ranks"),
        (4, "other3.json", "so they are from two runs"),
    ],
)
def test_mixed_jobs(tmp_path, capsys, size, kept, cause):
    job(tmp_path, lambda step: [9000] * size, zeros={3: 10**9}, name="other")
    for path in (path for path in tmp_path.iterdir() if path.name != kept):
        path.unlink()
    job(tmp_path, lambda step: [100] * (4 if size == 4 else 2))
    (tmp_path / "rank3.json").unlink(missing_ok=True)
    assert main(["profile", str(tmp_path)]) == 2
    assert cause in words(capsys.readouterr().err)


ON_THE_CPU = """
import sys, time, torch
import torch.distributed as dist

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 5
    def __getitem__(self, index):
        time.sleep(0.2 * dist.get_rank())
        return torch.ones(8)

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8)))
optimizer = torch.optim.SGD(model.parameters())
schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
save = torch.profiler.tensorboard_trace_handler(sys.argv[1], use_gzip=True)
with torch.profiler.profile(schedule=schedule, on_trace_ready=save, with_stack=True) as profiler:
    for batch in torch.utils.data.DataLoader(Slow()):
        model(batch).sum().backward()
        optimizer.step()
        profiler.step()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_real_ranks_on_the_cpu(tmp_path):
    (tmp_path / "train.py").write_text(ON_THE_CPU)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, tmp_path / "train.py", tmp_path / "traces"], check=True, timeout=200)
    found = truelap.read_trace(tmp_path / "traces")
    assert (found.straggler, found.straggler_phase, found.steps) == (1, "data", 3)
    assert 0.1 < found.ranks[0].exposed < 0.6
    assert found.modules["Linear"].backward > 0
