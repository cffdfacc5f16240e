"""Batches that are not full, and loading that runs beside the step."""

import pytest
from torch.utils.data import BatchSampler, DataLoader

import truelap
from tests.watching.planted import Model, Optimizer, Samples, apart, loader, train
from truelap.features.loaders.prefetch import _Reader


def watched(batches, epochs, forward=bool):
    model = Model(forward)
    optimizer = Optimizer(model)
    with truelap.watch() as w:
        for _ in range(epochs):
            train(model, optimizer, batches)
    return w.result


@pytest.mark.parametrize(("samples", "size"), [(20, 256), (33, 32), (150, 128), (100, 32)])
def test_short_epochs_are_judged_by_the_samples_that_they_have(ms, samples, size):
    run = watched(loader(samples, ms(1), batch_size=size), 30, ms(5))
    batches = -(-samples // size)
    assert run.samples / run.step.mean == pytest.approx(1e3 / (1 + 5 * batches / samples), 0.02)
    assert run.samples == pytest.approx(samples / batches, rel=0.05)
    assert run.verdict == "data-bound"


def test_the_starts_of_long_epochs_still_stand_apart(ms):
    run = watched(loader(32 * 20 + 1, ms(0.1), batch_size=32), 3, ms(5))
    assert apart(run)["epoch starts"] == 2


def test_a_dropped_last_batch_is_not_counted(ms):
    assert watched(loader(70, ms(1), batch_size=32, drop_last=True), 10).samples == 32


def test_prefetch_has_its_loaders_short_last_batch(ms):
    run = watched(truelap.prefetch(loader(9, batch_size=4), "cpu"), 30, ms(5))
    assert run.samples == pytest.approx(3, rel=0.05)


def test_a_sampler_of_the_users_is_not_asked_for_its_length(ms):
    asked = []

    class Order(list):
        def __len__(self):
            return asked.append(1) or 9

    batches = DataLoader(Samples(9), batch_sampler=BatchSampler(Order(range(9)), 4, False))
    assert (watched(batches, 2, ms(5)).steps, asked) == (6, [])


def test_a_loop_that_waits_for_prefetch_is_data_bound(ms, monkeypatch):
    assert watched(loader(20, ms(3)), 1, ms(6)).verdict == "compute-bound"
    take = _Reader.take
    monkeypatch.setattr(_Reader, "take", lambda self: ms(3)() or take(self))
    assert watched(truelap.prefetch(loader(20), "cpu"), 1, ms(6)).verdict == "data-bound"
