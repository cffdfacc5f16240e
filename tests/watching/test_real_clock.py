"""Lines, stages and workers, with planted delays and wide margins."""

import inspect
import os
import sys
import time
from itertools import chain
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import truelap
from tests.helpers import codes, words
from tests.watching.planted import Model, Optimizer, Samples, loader
from truelap.features.training.stage_costs import about_contention
from truelap.system import cpu as scheduler

pytestmark = pytest.mark.slow

X = torch.ones(3, 2)


def burn(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def log(pause):
    pause()


@pytest.mark.parametrize("pause", [lambda: time.sleep(0.01), lambda: burn(0.003)])
def test_the_slow_line_is_named(pause):
    model, interval = Model(), sys.getswitchinterval()
    with truelap.watch() as w:
        for x in loader(120):
            model(x).backward()
            log(pause)
    line = w.result.lines[0]
    assert "`log(pause)`" in line.place
    assert line.time > 0.5 * w.result.phases["other"]
    assert "slow-line" in codes(w.result)
    assert sys.getswitchinterval() == interval


def test_a_generators_wait_is_data():
    def batches():
        for _ in range(30):
            time.sleep(0.02)
            yield X

    model = Model()
    with truelap.watch() as w:
        for x in batches():
            model(x).backward()
    assert w.result.phases["data"] > 0.015
    assert (w.result.verdict, codes(w.result)) == ("data-bound", set())
    assert "no DataLoader was seen" in words(w.result)


class Strided:
    def __call__(self, x):
        return x.t()


class Picky(torch.nn.Module):
    def forward(self, x):
        time.sleep(0 if x.is_contiguous() else 0.04)
        return x + torch.rand(1)


def normalise(x):
    time.sleep(0.003)
    return x


KNOWN = normalise


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Pictures(Dataset):
    def __init__(self, file):
        self.file, self.transform = file, Compose([Strided(), Picky(), normalise])

    def __len__(self):
        return 100

    def __getitem__(self, index):
        assert isinstance(self.transform.transforms[1], Picky)
        assert list(inspect.signature({normalise: normalise}[KNOWN]).parameters) == ["x"]
        assert self.transform.transforms[2] is KNOWN
        Image.open(self.file).convert("L")
        return self.transform(torch.ones(2, 2) + float(os.environ.get("SEEN_BY_WORKER", 0)))


def collate(samples):
    time.sleep(0.002)
    return torch.stack(samples)


def start_worker(number):
    os.environ["SEEN_BY_WORKER"] = "5"


@pytest.mark.parametrize("method", [None, "fork", "spawn", "forkserver"])
def test_stages_are_timed_in_place_and_change_nothing(method, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.jpg")
    dataset, model = Pictures(tmp_path / "a.jpg"), Model()
    options = {"num_workers": 1, "multiprocessing_context": method} if method else {}
    batches = DataLoader(
        Subset(dataset, range(16)), 2, collate_fn=collate, worker_init_fn=start_worker, **options
    )

    def losses(source):
        torch.manual_seed(0)
        return [model(x).item() for x in source]

    with truelap.watch() as w:
        watched = losses(batches)
    stages = w.result.stages
    assert next(iter(stages)) == "Picky"
    assert {"reading", "decoding", "Strided", "Pictures.__getitem__"} < set(stages)
    for name, planted in {"Picky": 0.04, "normalise": 0.003, "collate": 0.001}.items():
        assert planted <= stages[name] < planted + 0.035
    assert (batches.worker_init_fn, dataset.transform.transforms[2]) == (start_worker, normalise)
    assert "__call__" not in vars(Picky)
    if method in ("spawn", "forkserver"):
        batches.multiprocessing_context = "fork"
    assert losses(batches) == watched


def test_helpers_of_an_iterable_dataset_are_stages():
    class Stream(IterableDataset):
        def __iter__(self):
            for _ in range(6):
                yield normalise(self.parse())

        def parse(self):
            time.sleep(0.02)
            return X[0]

    with truelap.watch() as w:
        assert len(list(DataLoader(Stream()))) == 6
    assert list(w.result.stages)[:2] == ["parse", "normalise"]


def test_each_dataset_of_a_concatenation_is_named():
    class Scans(Samples):
        def __getitem__(self, index):
            time.sleep(0.06)
            return self.transforms["train"][0](self.mask(super().__getitem__(index)))

        def mask(self, x):
            time.sleep(0.02)
            return x

    scans = Scans(9)
    scans.transforms = {"train": [Strided()], "names": ["a", "b"]}
    with truelap.watch() as w:
        assert len(list(DataLoader(ConcatDataset([Samples(2), Subset(scans, range(4))])))) == 6
    assert list(w.result.stages)[:2] == ["Scans.__getitem__", "mask"]
    assert {"Samples.__getitem__", "Strided"} < set(w.result.stages)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_sampler_is_not_blamed_on_a_stage(workers):
    def indices():
        for i in range(12):
            time.sleep(0.05)
            yield i

    model = Model()
    with truelap.watch() as w:
        for x in loader(12, sampler=indices(), num_workers=workers):
            model(x).backward()
    assert "look at the sampler" in words(w.result)
    assert "slowest stage" not in words(w.result)


@pytest.mark.parametrize(("combined", "sample"), [(zip, 0.16), (chain, 0.08)])
def test_zipped_loaders_add_up_and_chained_ones_do_not(combined, sample):
    model, loaders = Model(), [loader(6, lambda: time.sleep(0.08)) for _ in range(2)]
    with truelap.watch() as w:
        for _ in combined(*loaders):
            model(X).backward()
    assert sample <= sum(w.result.stages.values()) < 1.9 * sample
    assert "slowest stage is fetch" in words(w.result)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_that_deliver_in_bursts_show_their_mean_wait():
    model = Model(lambda: time.sleep(0.005))
    with truelap.watch() as w:
        for x in loader(32, lambda: time.sleep(0.2), num_workers=4, multiprocessing_context="fork"):
            model(x).backward()
    run = w.result
    assert 0.04 < run.step.median < 0.075
    assert 0.04 < run.step.mean < 0.075
    assert (run.verdict, codes(run)) == ("data-bound", set())


def test_a_rare_slow_sample_is_found_and_makes_the_loop_data_bound():
    model, fetched = Model(lambda: time.sleep(0.001)), iter(range(1, 999))
    with truelap.watch() as w:
        for x in loader(200, lambda: next(fetched) % 40 or time.sleep(0.2)):
            model(x).backward()
    assert (w.result.verdict, next(iter(w.result.stages))) == ("data-bound", "fetch")
    assert 0.003 < sum(w.result.stages.values()) < 0.01


def test_persistent_workers_outlive_the_watch():
    batches = loader(6, num_workers=1, persistent_workers=True)
    with truelap.watch():
        during = torch.cat(list(batches))
    assert torch.equal(torch.cat(list(batches)), during)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's schedstat")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_that_take_the_training_threads_core():
    def work(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass

    model, allowed = Model(lambda: work(0.02)), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with truelap.watch() as w:
            for x in loader(25, lambda: work(0.04), num_workers=2, multiprocessing_context="fork"):
                model(x).backward()
                Optimizer(model).step()
    finally:
        os.sched_setaffinity(0, allowed)
    assert "cpu-contention" in codes(w.result)
    assert "of 1 usable cores" in words(w.result)


def test_contention_is_not_blamed_on_idle_workers_or_with_cores_to_spare():
    seen = {"queued": 0.02, "workers": 2, "worker_cores": 1.5, "threads": 2, "cores": 2}
    assert list(about_contention(0.05, 0.03, **seen))
    for change in ({"worker_cores": 0.1}, {"cores": 16}, {"queued": 0.001}):
        assert not list(about_contention(0.05, 0.03, **seen | change))


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000"}),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, line, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": line, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert scheduler.cores(tmp_path) == 0.5
