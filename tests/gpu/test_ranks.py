"""NCCL with one rank, and with two that share the GPU."""

import pytest

import truelap
from tests.helpers import ROOT, codes, run_truelap

PRELUDE = f"""\
import os, sys, time, torch, torch.distributed as dist
sys.path.append({str(ROOT)!r})
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
"""


def scale(tmp_path, ranks, *program, options=()):
    file = tmp_path / "s.json"
    status, out, err = run_truelap(
        "scale", "--ranks", ranks, "--share", "-o", file, *options, *program
    )
    assert status == 0, out + err[-3000:]
    print(out)
    return truelap.load(file)[0]


def script(tmp_path, body):
    (tmp_path / "script.py").write_text(PRELUDE + body)
    return tmp_path / "script.py"


def test_the_examples(tmp_path):
    result = scale(tmp_path, "1,2", ROOT / "examples/ddp_training.py", options=["--steps", 30])
    assert (result.scaling, "shared-device" in codes(result)) == ("weak", True)
    assert result.rows[1].job.communication > result.rows[0].job.communication
    assert "Not a measure of scaling" in str(result)


def test_laps_are_timed_on_the_gpu(tmp_path):
    one, two = scale(tmp_path, "1,2", ROOT / "examples/blur_stack.py").rows
    assert (one.job.lap, one.latency.mean > 1e-3, len(two.latencies)) == ("blur", True, 2)


@pytest.mark.parametrize(
    "wrapped", ["torch.nn.parallel.DistributedDataParallel(model)", "fully_shard(model)"]
)
def test_a_straggler_shows_although_nccl_never_holds_the_host_up(tmp_path, wrapped):
    body = f"""
from torch.distributed.fsdp import fully_shard
model = torch.nn.Linear(64, 64).cuda()
model, x = {wrapped}, torch.ones(8, 64, device="cuda")
for _ in torch.utils.data.DataLoader(range(30)):
    time.sleep(0.05 * dist.get_rank())
    (loss := model(x).sum()).backward()
    loss.item()
dist.destroy_process_group()
"""
    job = scale(tmp_path, "2", script(tmp_path, body)).rows[0].job
    assert (job.straggler, job.straggler_phase) == (1, "other"), job
    assert job.members[0].blocked > 0.035, job


def test_bench_and_compare_keep_in_step(tmp_path):
    body = f"""
import truelap
from tests.features.distributed.in_step import check
with truelap.lap("all"):
    check("cuda", {str(tmp_path)!r})
    dist.destroy_process_group()
"""
    assert scale(tmp_path, "2", script(tmp_path, body)).ok


def test_doctor(tmp_path):
    assert run_truelap("doctor", "--ranks", 99)[0] == 2
    _, out, err = run_truelap("doctor", "--ranks", 2, "--share", "-o", tmp_path / "d.json")
    print(out)
    assert "over nccl" in out, out + err
    assert truelap.load(tmp_path / "d.json")[0].all_reduce[-1].nbytes == 256 << 20
