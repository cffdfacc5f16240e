"""Calls without gradients in a training loop: its own work, or checks that interrupt it."""

import pytest
import torch

import truelap
from tests.watching.planted import Model, Optimizer, apart, loader, split, train

X = torch.ones(3, 2)
with_and_without_a_loader = pytest.mark.parametrize(
    "batches", [lambda: loader(41), lambda: [X[:1]] * 41], ids=["loader", "list"]
)


@with_and_without_a_loader
@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("checked", ["in eval", "in training mode", "an average"])
def test_frequent_checks_are_not_forward(ms, batches, calls, checked):
    model, teacher, average = Model(ms(5)), Model(ms(2)).eval(), Model(ms(5))
    subject = average if checked == "an average" else model
    with truelap.watch() as w:
        for i, x in enumerate(batches()):
            with torch.no_grad():
                teacher(x)
            model.train()(x).backward()
            for _ in range(calls * (i % 4 == 0)):
                with torch.no_grad():
                    subject.train(checked == "in training mode")(X)
    assert (w.result.steps, w.result.samples, split(w.result)) == (41, 1, {"forward": 7})
    assert apart(w.result)["inference calls"] == 11 * calls


@with_and_without_a_loader
@pytest.mark.parametrize("own", [False, True])
def test_repeated_calls_in_every_step_are_its_work(ms, batches, own):
    model = Model(ms(5))
    teacher = model if own else Model(ms(5)).eval()
    with truelap.watch() as w:
        for x in batches():
            with torch.no_grad():
                for _ in range(3):
                    teacher(X)
            model(x).backward()
    assert (w.result.steps, w.result.samples, split(w.result)) == (41, 1, {"forward": 20})


def test_accuracy_on_every_batch_is_part_of_the_step(ms):
    model = Model(ms(5))
    with truelap.watch() as w:
        train(model, Optimizer(model), loader(30), torch.no_grad()(lambda: model.eval()(X)))
    assert (w.result.steps, split(w.result)) == (30, {"forward": 10})


def test_full_batch_training_leaves_its_validation_out(ms):
    model = Model(ms(5))
    with truelap.watch() as w:
        for _ in range(20):
            model.train()(X).backward()
            with torch.no_grad():
                model.eval()(X)
    assert (split(w.result), apart(w.result)["inference calls"]) == ({"forward": 5}, 20)


def test_checks_within_a_batchs_own_loop_leave_it_one_step(ms):
    model = Model(ms(1))
    with truelap.watch() as w:
        for i, x in enumerate(loader(60)):
            for update in range(3):
                model.train()(x).backward()
                if update == i % 2 == 0:
                    with torch.no_grad():
                        model.eval()(x)
    assert w.result.steps == 62  # the first batch is what tells
    assert split(w.result) == pytest.approx({"forward": 3.5}, rel=0.05)
