"""Stragglers, scaling efficiency and merging, with real gloo ranks on this machine's CPU."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import truelap
from benchmarks.common import print_table, print_target, seconds_for
from tests.features.distributed import synthetic

RUNS = 20
SCRIPT = """\
import os, sys, time, torch, torch.distributed as dist
work, delay, shared = map(float, sys.argv[1:])
def spend(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until: pass
def train(rank, **group):
    global model  # PyTorch can hang if the model is freed just after its last collective
    dist.init_process_group("gloo", rank=rank, **group)
    ranks = dist.get_world_size()
    model = torch.nn.Linear(16, 16)
    model.register_forward_pre_hook(lambda *_: spend(work * (1 - shared + shared / ranks)))
    model, batch = torch.nn.parallel.DistributedDataParallel(model), 8 // ranks if shared else 8
    for x in torch.utils.data.DataLoader(torch.randn(50 * batch, 16), batch):
        spend(delay * (rank == 1))
        model(x).sum().backward()
    dist.destroy_process_group()
def forked(rank):
    train(rank, init_method=f"file://{os.getcwd()}/{os.getppid()}", world_size=2)
torch.set_num_threads(1)
if "RANK" in os.environ: train(int(os.environ["RANK"]))
else: torch.multiprocessing.start_processes(forked, nprocs=2, start_method="fork")
"""


def command(folder: str, *words: object) -> object:
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    variables["PYTHONPATH"] = str(Path(truelap.__file__).parents[1])
    line = [sys.executable, "-m", "truelap", *map(str, words)]
    done = subprocess.run(line, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def measured(folder: str, *words: object, plant: tuple) -> object:
    Path(folder, "script.py").write_text(SCRIPT)
    command(folder, *words, "-o", "out.json", "script.py", *plant)
    return truelap.load(Path(folder, "out.json"))[0]


def merging(folder: str) -> None:
    """This comes first, as the peak memory of children cannot be reset."""
    rows = []
    for size in (256, 1024):
        for run in synthetic.job(size, slow=77, delay=2.2, steps=1000, noise=0.05):
            run.save(Path(folder, f"{size}.rank{run.rank.number}.json"))
        seconds = seconds_for(command, folder, "report", f"{size}.rank*.json")
        report = command(folder, "report", f"{size}.rank*.json")
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
        rows.append([size, round(seconds, 1), round(peak), len(report.splitlines())])
        assert "rank 77" in report
    print_table(["rank files", "seconds", "peak MB", "lines"], rows)
    (_, few, _, _), (_, many, peak, lines) = rows
    met = many < 10 and peak < 1000 and many < 4.5 * few and lines <= 24
    print_target("1,024 files in 10 s and 1 GB, linearly, on one screen", str(rows[1]), met)


def stragglers(folder: str) -> None:
    named = {
        delay: [measured(folder, "run", plant=(0.02, delay, 0)).straggler for _ in range(RUNS)]
        for delay in (0.002, 0)
    }
    found, false = named[0.002].count(1), RUNS - named[0].count(None)
    print_target("a 10% straggler named", f"{found} of {RUNS}", found == RUNS)
    print_target("none named when balanced", f"{false} of {RUNS}", not false)


def efficiency(folder: str) -> None:
    """The step's real work and all-reduce come on top of what is planted."""
    cases = {
        "weak, perfect": ((0.2, 0, 0), 1.0),
        "weak, a rank 25% late": ((0.2, 0.05, 0), 0.8),
        "strong, 25% serial": ((0.4, 0, 0.75), 0.8),
        "strong, 60% serial": ((0.3, 0, 0.4), 0.625),
    }
    rows = []
    for name, (plant, planted) in cases.items():
        result = measured(folder, "scale", "--ranks", "1,2", "--steps", 20, plant=plant)
        row = result.rows[1]
        lost = (f"{100 * share:.1f}" for share in row.lost.values())
        rows.append([name, result.scaling, 100 * planted, round(100 * row.efficiency, 1), *lost])
    print_table(
        ["planted", "called", "true, %", "found", "communication", "waiting", "compute"], rows
    )
    worst = max(abs(row[2] - row[3]) for row in rows)
    print_target("efficiency within 3 points", f"{worst:.1f} at worst", worst <= 3)


if __name__ == "__main__":
    for part in (merging, efficiency, stragglers):
        with tempfile.TemporaryDirectory() as scratch:
            part(scratch)
