"""Few batches are timed by stage, and they need not be typical of the rest."""

from itertools import chain, repeat
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import truelap
from tests.watching.planted import Samples
from truelap.watching.hooks import loader_stages, pipeline


def virtual_time(clock):
    return SimpleNamespace(monotonic=clock.now, perf_counter=clock.now, thread_time=clock.now)


@pytest.fixture
def stage_ms(clock, ms, monkeypatch):
    """Loads a batch of one sample for each delay of `decode`; `crop` always takes 1 ms."""
    monkeypatch.setattr(loader_stages, "time", virtual_time(clock))
    find = pipeline.stages_of
    monkeypatch.setattr(pipeline, "stages_of", lambda dataset: ms(1)() or find(dataset))

    def load(first, then, batches):
        delays = chain(first, repeat(then))

        class Images(Dataset):
            def __len__(self):
                return batches

            def __getitem__(self, index):
                return self.crop(self.decode())

            def decode(self):
                ms(next(delays))()

            def crop(self, image):
                ms(1)()
                return torch.ones(1)

        with truelap.watch() as w:
            assert len(list(DataLoader(Images()))) == batches
        return {name: seconds * 1e3 for name, seconds in w.result.stages.items()}

    return load


@pytest.mark.parametrize("batches", [100, 1000])
def test_one_hiccup_in_a_timed_batch_does_not_make_its_stage_the_slowest(stage_ms, batches):
    found = stage_ms([0.2, 0.2, 25], 0.2, batches)
    assert next(iter(found)) == "crop"
    assert found["crop"] == pytest.approx(1, abs=0.01)
    assert found["decode"] == pytest.approx(0.2 + 25 / batches, rel=0.25)


def test_slow_first_batches_do_not_set_what_a_sample_costs(stage_ms):
    assert sum(stage_ms([10] * 6, 1, 150).values()) == pytest.approx(2 + 9 * 6 / 150, rel=0.05)


@pytest.mark.parametrize("sizes", [(2, 14), (14, 2)])
def test_batches_of_other_sizes_than_the_timed_ones_are_no_stalls(clock, ms, monkeypatch, sizes):
    monkeypatch.setattr(loader_stages, "time", virtual_time(clock))
    find = pipeline.stages_of
    monkeypatch.setattr(pipeline, "stages_of", lambda dataset: ms(1)() or find(dataset))
    order = [[0] * size for size in [sizes[0]] * 6 + [sizes[1]] * 40]
    with truelap.watch() as w:
        assert len(list(DataLoader(Samples(1, ms(1)), batch_sampler=order))) == 46
    assert sum(w.result.stages.values()) == pytest.approx(1e-3, rel=0.01)


def test_pinning_is_shared_among_the_samples_of_a_batch(clock, ms, monkeypatch):
    monkeypatch.setattr(loader_stages, "time", virtual_time(clock))
    pinning = torch.utils.data._utils.pin_memory
    monkeypatch.setattr(pinning, "pin_memory", lambda batch: ms(8)())
    with truelap.watch() as w:
        for batch in DataLoader(range(40), 4):
            pinning.pin_memory(batch)  # as the loader does where there is a GPU
    assert w.result.stages["pinning"] == pytest.approx(2e-3, rel=1e-3)
