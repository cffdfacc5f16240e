import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import truelap
from tests.helpers import codes, run_python, words
from tests.watching.planted import Model, Optimizer, loader
from truelap.cli import main
from truelap.features.loaders import api as tune
from truelap.features.loaders import tuner
from truelap.introspect import portable

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
cpu_only = pytest.mark.skipif(
    torch.cuda.is_available(), reason="each trial process is slow to start"
)


@pytest.fixture(autouse=True)
def _quick_and_leaving_no_process(monkeypatch):
    def children():
        alive = psutil.Process().children(recursive=True)
        return {child for child in alive if child.status() != psutil.STATUS_ZOMBIE}

    monkeypatch.setattr(tuner, "trial_length", lambda budget: 0.05)
    before = children()
    yield
    assert children() <= before


@pytest.fixture
def forking():
    """Closures reach only a forked worker, and Python 3.14 no longer forks unasked."""
    usual = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(usual, force=True)


@pytest.mark.usefixtures("forking")
def test_it_finds_workers_and_leaves_everything_as_it_was(tmp_path):
    model = Model(lambda: time.sleep(0.005))
    optimizer, order = Optimizer(model), torch.Generator().manual_seed(3)
    batches = loader(5000, lambda: time.sleep(0.04), shuffle=True, generator=order)

    def step(x):
        random.random(), np.random.rand(), torch.rand(300, 300).mm(torch.rand(300, 300))
        model(x).backward()
        optimizer.step()

    def state():
        tensors = torch.get_rng_state(), order.get_state(), *model.parameters()
        randoms = random.getstate(), np.random.get_state()[2]
        return [t.tolist() for t in tensors], randoms, torch.get_num_threads(), dict(vars(batches))

    step(torch.ones(2))  # so that OpenMP has threads that a fork loses
    before = state()
    tuning = truelap.tune_loader(batches, step)
    assert state() == before
    assert tuning.best["num_workers"] >= 2
    assert DataLoader(batches.dataset, **tuning.best).num_workers == tuning.winner.num_workers
    assert tuning.winner.repeat
    assert 0.005 < tuning.floor < tuning.trials[0].step
    assert 0.04 <= tuning.stages["fetch"] < 0.06
    assert f"DataLoader(..., num_workers={tuning.winner.num_workers}" in words(tuning)
    tuning.save(tmp_path / "tuning.json")
    assert truelap.load(tmp_path / "tuning.json") == [tuning]


@cpu_only
@pytest.mark.usefixtures("forking")
def test_a_list_of_workers_is_the_plain_sweep():
    lock = threading.Lock()  # which could not be pickled
    tuning = truelap.tune_loader(loader(8, lambda: lock and time.sleep(0.01)), workers=[3, 0, 1])
    assert [trial.num_workers for trial in tuning.trials if not trial.repeat] == [3, 0, 1]
    assert {trial.threads for trial in tuning.trials} == {torch.get_num_threads()}
    assert tuning.floor is None
    assert all(trial.memory and trial.startup for trial in tuning.trials if trial.num_workers)


@cpu_only
@pytest.mark.usefixtures("forking")
def test_candidates_follow_the_usable_cores(monkeypatch):
    monkeypatch.setattr(tuner.cpu, "cores", lambda: 1.0)
    tuning = truelap.tune_loader(loader(500, lambda: time.sleep(0.01), num_workers=0))
    assert max(trial.num_workers for trial in tuning.trials) == 2


@cpu_only
@pytest.mark.usefixtures("forking")
def test_a_stuck_trial_and_a_killed_worker_are_recorded(monkeypatch):
    def fetch():
        workers = getattr(get_worker_info(), "num_workers", 0)
        if workers == 0:
            time.sleep(1000)
        if workers == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(tuner, "_step_timeout", lambda budget: 2)
    tuning = truelap.tune_loader(loader(50, fetch), workers=[0, 1, 2])
    stuck, _, killed = (trial.error for trial in tuning.trials[:3])
    assert (stuck[:5], "killed" in killed.lower()) == ("stuck", True)
    assert tuning.best["num_workers"] == 1


class Stream(IterableDataset):
    def __init__(self, length, sharded, sample=float):
        self.length, self.sharded, self.sample = length, sharded, sample

    def __iter__(self):
        worker = get_worker_info()
        share = (worker.id, worker.num_workers) if worker and self.sharded else (0, 1)
        for i in range(share[0], self.length, share[1]):
            time.sleep(0.001)
            yield self.sample(i)


class Sized(Stream):
    def __len__(self):
        return self.length


def noisy(i):
    return i + torch.rand(2)


@cpu_only
@pytest.mark.parametrize(
    ("dataset", "repeats"),
    [
        (Stream(40, False, noisy), True),
        (Stream(10**9, False), True),
        (Sized(10**6, False, noisy), True),
        (Stream(40, True), False),
        (Sized(10**6, True, lambda i: torch.zeros(2)), False),
        (Stream(10**9, False, lambda i: torch.rand(2)), False),
    ],
    ids=["short", "long", "augmented", "sharded", "constant", "random"],
)
def test_duplicate_samples_are_no_speed_up(dataset, repeats):
    tuning = truelap.tune_loader(DataLoader(dataset, 4), workers=[0, 2])
    assert ("duplicate-samples" in codes(tuning)) == repeats
    assert not repeats or tuning.best["num_workers"] == 0


@cpu_only
def test_settings_that_all_repeat_samples_are_not_said_to_have_failed():
    tuning = truelap.tune_loader(DataLoader(Stream(40, False), 4), workers=[2])
    assert (tuning.ok, [trial.error for trial in tuning.trials]) == (False, [None])
    assert "each one repeats samples" in words(tuning)


def test_a_scripts_own_classes_reach_a_new_process_and_its_spawned_workers(tmp_path):
    assert "True 1" in run_python(f"""
        import numpy, torch, truelap
        numpy.save(r"{tmp_path}/rows", numpy.ones((8, 2), "float32"))
        class Rows(torch.utils.data.Dataset):
            rows = numpy.load(r"{tmp_path}/rows.npy", mmap_mode="r")
            def __len__(self): return 8
            def __getitem__(self, i): return torch.tensor(self.rows[i])
        model = torch.nn.Linear(2, 2).to("cuda" if torch.cuda.is_available() else "cpu")
        loader = torch.utils.data.DataLoader(
            Rows(), 2, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
        step = lambda x: model(x.to(model.weight.device)).sum().backward()
        tuning = truelap.tune_loader(loader, step, 120, workers=[1])
        print(model.weight.grad is None, tuning.winner.num_workers)
    """)


def test_a_step_in_a_new_process_can_read_the_callers_flags_in_either_style():
    assert "tuned" in run_python("""
        import torch, truelap
        import torch.backends.cudnn as cudnn
        from truelap.introspect import portable
        portable._can_fork = lambda *_: False  # as on a machine with a GPU
        torch.set_float32_matmul_precision("high")
        cudnn.allow_tf32, cudnn.benchmark, matmul = False, True, torch.backends.cuda.matmul
        matmul.allow_fp16_reduced_precision_reduction = False
        def step(x):
            assert torch.get_float32_matmul_precision() == "high"
            assert torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
            assert cudnn.benchmark and not matmul.allow_fp16_reduced_precision_reduction
        tuning = truelap.tune_loader(torch.utils.data.DataLoader(range(8)), step, 12, workers=[0])
        print("tuned" if tuning.ok else tuning)
    """)


def test_where_a_fork_can_crash_it_is_the_last_resort(monkeypatch):
    monkeypatch.setattr(portable, "_can_fork", lambda *_: True)
    monkeypatch.setattr(portable, "_matmuls_can_crash_in_a_fork", lambda: True)
    monkeypatch.setattr(tune, "run", lambda *_, fork=False: fork)
    lock = threading.Lock()  # which cannot be pickled
    steps = torch.neg, lambda x: lock, None
    assert [truelap.tune_loader(loader(2), step) for step in steps] == [False, True, True]


def test_windows_is_refused_in_a_sentence(monkeypatch, capsys):
    monkeypatch.setattr(tune, "sys", SimpleNamespace(platform="win32", modules=sys.modules))
    with pytest.raises(ValueError, match="on Windows"):
        truelap.tune_loader(loader(2))
    assert main(["loader", f"{__file__}:noisy"]) == 2
    assert "on Windows" in capsys.readouterr().err


@cpu_only
def test_bad_input(monkeypatch):
    for arguments, options, cause in [
        (([1, 2],), {}, "must be a torch DataLoader"),
        ((loader(2), 3), {}, "step must be callable"),
        ((loader(2), None, 0), {}, "budget"),
        ((loader(2),), {"workers": [-1]}, "workers must list"),
        ((loader(0),), {}, "yields no batch"),
        ((loader(2), lambda x: 1 / 0), {}, "ZeroDivisionError"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
            truelap.tune_loader(*arguments, **options)
    monkeypatch.setattr(portable, "_can_fork", lambda *_: False)
    with pytest.raises(TypeError, match=r"cannot be copied.*truelap loader"):
        truelap.tune_loader(loader(2, threading.Lock().locked))
