"""Real ranks over gloo on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import truelap
from tests.helpers import ROOT, codes, run_truelap, start_truelap, survivors, words
from truelap.cli import main
from truelap.features.distributed import torchrun

pytestmark = pytest.mark.slow

CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
TRAINING = """\
import datetime, os, sys, time, torch, torch.distributed as dist
def train(rank, /, wrap="ddp", fault=None, **group):
    global model  # PyTorch can hang if the model is freed just after its last collective
    dist.init_process_group("gloo", **group)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model.register_forward_pre_hook(lambda *_: time.sleep(0.02))
    if wrap == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard
        fully_shard(model)
    for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(100, 2), 4)):
        if rank == 1:
            time.sleep(0.03)
            if fault and step == 8:
                fault()
        model(x).sum().backward()
    dist.destroy_process_group()
def hang():
    print("hanging", file=sys.stderr, flush=True)
    time.sleep(999)
def spawn(wrap="ddp", fault=None, timeout=60):
    def body(rank):
        train(rank, wrap, fault, init_method=f"file://{os.getcwd()}/meet", rank=rank, world_size=2,
              timeout=datetime.timedelta(seconds=timeout))
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(body, nprocs=2, start_method="fork")
"""


def script(body):
    Path("train.py").write_text(f"{TRAINING}{body}\n")
    return Path("train.py").absolute()


def check_the_straggler(job):
    assert (job.straggler, job.straggler_phase) == (1, "other"), job
    assert job.waiting > 0.008, job
    assert job.members[0].blocked > 0.02, job


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_spawned_ranks(wrap):
    if wrap == "fsdp" and torch.__version__ < "2.8":
        pytest.skip("this PyTorch cannot shard a model on a CPU")
    status, _, err = run_truelap("run", "-o", "r.json", script(f"spawn({wrap!r})"), env=CPU)
    assert status == 0, err
    job, *ranks = truelap.load("r.json")
    check_the_straggler(job)
    assert [run.steps for run in ranks] == [25, 25]
    assert "time.sleep(0.03)" in words(err)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("fault=hang, timeout=4", "Rank 1 hung, at train.py:16 `fault()`, in train.py:21"),
        ("fault=lambda: os.kill(os.getpid(), 9)", "Rank 1 died, by SIGKILL"),
    ],
)
def test_the_rank_at_fault_is_named(options, says):
    status, _, err = run_truelap("run", script(f"spawn({options})"), env=CPU)
    assert (status, says in words(err)) == (1, True), err


def test_a_pools_workers_are_separate_runs_and_steps_ends_it(monkeypatch, capfd):
    monkeypatch.setattr("truelap.features.training.script._TO_NOTICE", 0.5)
    name = script(
        "def work(rank):\n"
        "    model = torch.nn.Linear(2, 2)\n"
        "    for step in range(9999):\n"
        "        model(torch.ones(2)).sum().backward(); time.sleep(0.06 + 0.06 * rank)\n"
        # A first step can outlast all of the other worker's.
        "        if step == 3: barrier.wait()\n"
        "context = torch.multiprocessing.get_context('fork'); barrier = context.Barrier(2)\n"
        "context.Pool(2).map(work, [0, 1], 1)"
    )
    assert main(["run", "--steps", "15", "-o", "r.json", str(name)]) == 0
    runs = truelap.load("r.json")
    assert [(run.kind, run.name[-9:]) for run in runs] == [("run", f"process {n}") for n in (1, 2)]
    assert "straggler" not in capfd.readouterr().err
    assert not survivors(name)


def test_two_nodes_write_a_file_for_each_rank():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    name, variables = script("train(int(os.environ['RANK']))"), os.environ | CPU
    variables["PYTHONPATH"] = str(ROOT / "src")
    agent = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    agent.append(f"--master-port={port}")
    run = ["-m", "truelap", "run", "--steps", "20", "-o", "r.json"]
    commands = [*agent, "--node-rank=0", *run, name], [*run, *agent, "--node-rank=1", name]
    nodes = [subprocess.Popen([sys.executable, *c], env=variables) for c in commands]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert main(["report", "r.rank0.json", "r.rank1.json", "-o", "job.json"]) == 0
    check_the_straggler(truelap.load("job.json")[0])
    assert socket.gethostname() not in Path("job.json").read_text().split('"')


def test_scale_splits_the_loss_and_names_a_rank_that_hangs():
    name = script(
        "print(f'{sys.argv[1:]} {torch.get_num_threads()}')\n"  # one write, as ranks share it
        "train(int(os.environ['RANK']), fault=hang if os.environ['WORLD_SIZE'] == '3' else None)"
    )
    options = ["--ranks", "3, 1,2", "--steps", 20, "--timeout", "4s", "--threads", 1]
    status, out, err = run_truelap("scale", *options, "-o", "s.json", name, "--n", "-m", env=CPU)
    (result,) = truelap.load("s.json")
    one, two, three = result.rows
    assert (status, result.scaling, err.count("['--n', '-m'] 1")) == (1, "weak", 6), out + err
    assert (one.efficiency, 0.25 < two.efficiency < 0.6) == (1, True), out
    check_the_straggler(two.job)
    assert (three.throughput, "Rank 1 hung" in three.error) == (None, True), out
    assert not survivors(name)


def test_ctrl_c_keeps_finished_sizes_and_leaves_no_process():
    (name := Path("laps.py").absolute()).write_text(
        "import os, signal, time, truelap\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "for _ in range(3):\n"
        "    with truelap.lap('nap'): time.sleep(0.01)\n"
        "if os.environ['WORLD_SIZE'] == '2': print('hanging', flush=True); time.sleep(999)"
    )
    with start_truelap("scale", "--ranks", "1,2", "-o", "s.json", name, env=CPU) as process:
        next(line for line in process.stderr if "hanging" in line)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert (process.returncode, survivors(name)) == (130, [])
    assert [row.ranks for row in truelap.load("s.json")[0].rows] == [1]


def test_the_blur_example_is_right_and_its_lap_is_timed():
    example = ROOT / "examples" / "blur_stack.py"
    options = ["--ranks", "2", "--threads", 64, "-o", "s.json"]
    status, out, err = run_truelap("scale", *options, example, "--size", 40, env=CPU)
    (result,) = truelap.load("s.json")
    assert (status, err.count("match one rank's")) == (0, 2), out + err
    assert (result.rows[0].job.lap, result.unit) == ("blur", "laps")
    assert "shared-cores" in codes(result) or result.environment["cores"] >= 128


def test_doctor_times_all_reduce():
    run_truelap("doctor", "--ranks", 2, "-o", "d.json", env=CPU)
    rows = truelap.load("d.json")[0].all_reduce
    assert [rows[0].nbytes, rows[-1].nbytes] == [4, 4 << 20]
    assert rows[-1].bus_bandwidth == pytest.approx(rows[-1].nbytes / rows[-1].time)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["scale", "--ranks", "1,4", "a.py"], "4 ranks need as many GPUs"),
        (["doctor", "--ranks", "3"], "--share"),
        (["scale", "--ranks", "0", "a.py"], "from 1 to"),
        (["scale", "--ranks", "1", "b.py"], "no file"),
        (["scale", "--ranks", "1", "--threads", "0", "a.py"], "--threads"),
    ],
)
def test_refused_before_anything_starts(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(torchrun.driver, "start", lambda: 2)
    Path("a.py").write_text("open('ran', 'w')")
    assert (main(arguments), Path("ran").exists()) == (2, False)
    assert cause in capsys.readouterr().err
