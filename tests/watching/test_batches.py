"""Batches that are not full, and loading that runs beside the step."""

from contextlib import suppress

import pytest
from torch.utils.data import BatchSampler, DataLoader

import truelap
from tests.watching.planted import Model, Optimizer, Samples, apart, loader, split, train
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


def ahead_by_one(batches):
    """As Accelerate's loader does, to know which batch is the last."""
    batches = iter(batches)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


@pytest.mark.parametrize("wrap", [iter, ahead_by_one])
@pytest.mark.parametrize("group", [1, 8, 16, 32])
def test_a_fetch_counts_in_the_step_that_uses_its_batch(ms, wrap, group):
    model = Model(ms(20))
    optimizer = Optimizer(model)
    with truelap.watch() as w:
        for _ in range(3):
            batches = wrap(loader(32, ms(40)))
            for _ in range(32 // group):
                for x in [next(batches) for _ in range(group)]:
                    model(x).backward()
                optimizer.step()
    assert (w.result.steps, w.result.verdict, len(w.result.segments)) == (96, "data-bound", 1)
    assert split(w.result) == pytest.approx({"data": 40, "forward": 20}, rel=0.02)


def test_two_batches_for_each_step_both_count_in_it(ms):
    model, batches = Model(ms(5)), iter(loader(60, ms(3)))
    with truelap.watch() as w:
        for _ in range(30):
            model(next(batches) + next(batches)).backward()
    assert (w.result.steps, split(w.result)) == (30, pytest.approx({"data": 6, "forward": 5}, 0.02))


def peek_with_next(batches):
    return next(batches)


def peek_with_break(batches):
    for x in batches:  # noqa: B007
        break
    return x


@pytest.mark.parametrize("peek", [peek_with_next, peek_with_break])
def test_an_iterator_that_was_only_peeked_at_paces_nothing(ms, peek):
    model, batches = Model(ms(5)), iter(loader(20))
    with truelap.watch() as w:
        with suppress(OSError):  # its handler jumps back, but is no loop
            x = peek(batches)
        train(model, Optimizer(model), [x] * 200)
    assert (w.result.steps, split(w.result)) == (200, {"forward": 5})


def test_a_loop_that_was_left_paces_nothing(ms):
    model, batches = Model(ms(5)), iter(loader(20))
    with truelap.watch() as w:
        for x in batches:
            if x.sum() > 4:
                break
        for _ in range(50):
            model(x).backward()
    assert w.result.steps == 50


def test_any_number_of_updates_on_a_batch_is_one_step(ms):
    model, batches = Model(ms(5)), loader(3)
    optimizer, reading = Optimizer(model), iter(batches)
    with truelap.watch() as w:
        for _ in range(8):
            try:
                x = next(reading)
            except StopIteration:
                x = next(reading := iter(batches))
            train(model, optimizer, [x] * 80)
    assert (w.result.steps, split(w.result)["forward"]) == (8, 400)
