"""Loops of many shapes, on a virtual clock. Planted times are in milliseconds."""

import sys
import threading
import time
from contextlib import suppress

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import truelap
from tests.helpers import codes, words
from tests.watching.planted import Model, Optimizer, apart, loader, split, train
from truelap.features.training.analysis import summarise
from truelap.watching import journal_writer, session, step_clock
from truelap.watching.journal import Journal

X = torch.ones(3, 2)


def test_each_phase_is_exclusive_and_they_add_up(ms):
    model = Model(ms(10), ms(6))
    with truelap.watch() as w:
        train(model, Optimizer(model, ms(3)), loader(40, ms(10), batch_size=2), ms(15))
    run = w.result
    assert split(run) == {"data": 20, "forward": 10, "backward": 6, "optimizer": 3, "other": 15}
    assert (run.steps, run.updates, run.samples, run.verdict) == (20, 20, 2, "data-bound")
    assert run.gain == pytest.approx(54 / 34, rel=1e-3)
    assert (run.device, run.idle, codes(run)) == (None, None, set())


def test_what_is_not_steady_stands_apart(ms):
    delays = iter([900, 40, 20, *[10] * 200])
    model, steps = Model(lambda: ms(next(delays))()), iter(range(100))
    optimizer = Optimizer(model)
    with truelap.watch() as w:
        for _ in range(3):
            train(model, optimizer, loader(20), lambda: next(steps) in (25, 47) and ms(500)())
            with torch.no_grad():
                for x in loader(4, ms(100)):
                    model(x)
            ms(2000)()
    run = w.result
    assert (run.steps, split(run)) == (60, {"forward": 10})
    expected = {"first step": 1, "warm-up": 2, "epoch starts": 2, "slow steps": 2, "validation": 12}
    assert apart(run) == expected
    assert run.apart["slow steps"].time == pytest.approx(1.02, rel=1e-3)
    assert (run.verdict, run.causes[0].outside) == ("host-bound", "between epochs")
    assert 'much of it in "between epochs"' in words(run)


def test_a_cold_check_before_training_is_not_what_validation_costs(ms):
    delays = iter([2000, *[10] * 99])
    model = Model(lambda: ms(next(delays))())
    with truelap.watch() as w:
        for _ in range(2):
            with torch.no_grad():
                for x in loader(2):
                    model(x)
            train(model, Optimizer(model), loader(20))
    assert w.result.apart["validation"].time == pytest.approx(0.03, rel=0.01)
    assert 'in "validation"' not in words(w.result)


@pytest.mark.parametrize("checks", [0, 60])
def test_the_timeline_has_the_first_training_steps(ms, checks):
    @truelap.lap("log")
    def log():
        ms(15)()
        for _ in range(100):  # these copy nothing, and must not use up the timeline's room
            X.to(X.device).to(torch.float64)

    model = Model(ms(10), ms(6))
    with truelap.watch() as w:
        with torch.no_grad():
            for x in loader(checks):
                model(x)
        train(model, Optimizer(model), loader(99, ms(20)), log)
    steps, host, laps = (list(track)[-20:] for track in w.result.timeline.tracks)
    assert (steps[-1].name, host[-1].end) == ("training 40", pytest.approx(steps[-1].end))
    lengths = [(span.name, round(1e3 * (span.end - span.start))) for span in (*host, laps[-1])]
    expected = [("data", 20), ("forward", 10), ("backward", 6), ("other", 15), ("log", 15)]
    assert [pair for pair in lengths if pair[1]][-5:] == expected
    assert w.result.timeline.began == pytest.approx(time.time(), abs=300)


def test_a_cost_that_comes_often_is_part_of_the_step(ms):
    model, steps = Model(ms(10)), iter(range(100))
    with truelap.watch() as w:
        train(model, Optimizer(model), loader(41), lambda: next(steps) % 4 == 3 and ms(80)())
    assert split(w.result) == {"forward": 10, "other": 20}


def test_accumulation_counts_batches_and_updates_apart(ms):
    model = Model(ms(4))
    optimizer = Optimizer(model, ms(80))
    with truelap.watch() as w:
        for i, x in enumerate(loader(48), 1):
            model(x).backward()
            if i % 8 == 0:
                optimizer.step()
    assert (w.result.steps, w.result.updates) == (48, 6)
    assert split(w.result) == {"forward": 4, "optimizer": 10}
    assert w.result.step.median == pytest.approx(0.014, rel=1e-3)


def test_batches_that_are_fetched_ahead_are_still_counted_one_by_one(ms):
    model, batches = Model(ms(4)), iter(loader(30, ms(2)))
    optimizer = Optimizer(model)
    with truelap.watch() as w:
        for _ in range(10):
            for x in [next(batches) for _ in range(3)]:
                model(x).backward()
            optimizer.step()
    assert (w.result.steps, w.result.updates) == (30, 10)


def test_two_loaders_two_optimizers_and_an_inner_loop_are_one_step(ms):
    critic, maker = Model(ms(1)), Model(ms(5))
    for_critic, for_maker = Optimizer(critic, ms(1)), Optimizer(maker, ms(2))
    with truelap.watch() as w:
        for x, z in zip(loader(12, ms(1)), loader(12, ms(2)), strict=False):
            for _ in range(3):
                critic(x).backward()
                for_critic.step()
            maker(z).backward()
            for_maker.step()
    assert (w.result.steps, split(w.result)) == (12, {"data": 3, "forward": 8, "optimizer": 5})


@pytest.mark.parametrize("batches", [lambda: loader(9), lambda: [X] * 9])
def test_a_closure_is_not_the_optimizers_time(ms, batches):
    model = Model(ms(2), ms(3))

    class Twice(Optimizer):
        def step(self, closure):
            closure()
            super().step(closure=closure)

    def closure():
        model(X).backward()
        ms(1)()

    optimizer = Twice(model, ms(7))
    with truelap.watch() as w:
        for _ in batches():
            optimizer.step(closure)
    assert w.result.steps == 9
    assert split(w.result) == {"forward": 4, "backward": 6, "optimizer": 7, "other": 2}


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputing_a_checkpoint_is_backward(ms, reentrant):
    model = Model(ms(5))
    with truelap.watch() as w:
        for x in loader(8):
            checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).backward()
    assert (w.result.steps, split(w.result)) == (8, {"forward": 5, "backward": 5})


def test_steps_that_the_scaler_skips_are_counted(ms):
    model, scaler = Model(ms(5)), torch.amp.GradScaler("cpu")
    optimizer = Optimizer(model)
    with truelap.watch() as w:
        for i, x in enumerate(loader(10)):
            optimizer.zero_grad()
            scaler.scale(model(x + 1) * (float("inf") if i < 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (w.result.steps, w.result.updates) == (10, 7)


def test_a_module_in_the_loader_is_data_and_one_in_a_thread_is_nothing(ms):
    transform, model = Model(ms(4)), Model(lambda: in_thread(lambda: replica(X)))
    replica = Model(ms(3))
    with truelap.watch() as w:
        train(model, Optimizer(model), loader(8, lambda: transform(X)))
    assert split(w.result) == {"data": 4, "forward": 3}


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_a_loop_in_another_thread(ms):
    model = Model(ms(4))
    with truelap.watch() as w:
        in_thread(lambda: train(model, Optimizer(model), loader(8, ms(1))))
    assert (w.result.steps, split(w.result)) == (8, {"data": 1, "forward": 4})


@pytest.mark.parametrize(
    "batches",
    [lambda: [X] * 15, lambda: list(loader(15)), lambda: [next(iter(loader(3)))] * 15],
    ids=["no loader", "read beforehand", "one batch"],
)
def test_loops_that_no_loader_paces(ms, batches):
    model = Model(ms(4), ms(2))
    with truelap.watch() as w:
        train(model, Optimizer(model), batches(), ms(1))
        ms(5000)()
    assert (w.result.steps, split(w.result)) == (15, {"forward": 4, "backward": 2, "other": 1})
    assert w.result.apart["last step"].time < 0.01


def test_validation_without_a_loader_and_a_fetch_that_never_ends(ms):
    def interrupted():
        ms(3000)()
        raise KeyboardInterrupt

    model, w = Model(ms(4)), truelap.watch()
    with pytest.raises(KeyboardInterrupt), w:  # noqa: PT012
        for _ in range(3):
            train(model.train(), Optimizer(model), [X] * 5)
            with torch.no_grad():
                for _ in range(4):
                    model.eval()(X)
        next(iter(loader(1, interrupted)))
    assert (w.result.steps, apart(w.result)["inference calls"]) == (15, 12)
    assert w.result.apart["unfinished fetch"].time == pytest.approx(3, rel=0.01)


def test_no_loader_is_no_zero(ms):
    model = Model(ms(4))
    with truelap.watch() as w:
        train(model, Optimizer(model), [X] * 5)
    assert "data not measured" in words(w.result)


def test_a_loop_without_modules(ms):
    weight = torch.ones(2, requires_grad=True)
    with truelap.watch() as w:
        for _ in range(9):
            ms(3)()
            torch.autograd.grad((X * weight).sum(), weight)
    assert (w.result.steps, split(w.result)) == (9, {"other": 3})


def test_a_cell_that_is_unrolled_by_hand_is_one_step(ms):
    cell = Model(ms(1))
    with truelap.watch() as w:
        for _ in range(9):
            sum(cell(X) for _ in range(5)).backward()
    assert (w.result.steps, split(w.result)) == (9, {"forward": 5})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("batches", [lambda: loader(9), lambda: [X] * 9])
def test_inference(ms, mode, batches):
    model = Model(ms(4))
    with truelap.watch() as w, mode():
        for x in batches():
            model(x)
    assert (w.result.steps, w.result.unit, split(w.result)) == (9, "inference step", {"forward": 4})


def test_a_loader_with_any_consumer(ms):
    with truelap.watch() as w:
        for _ in loader(9, ms(8)):
            ms(2)()
    assert (w.result.steps, w.result.unit) == (9, "batch")
    assert split(w.result) == {"data": 8, "other": 2}


def test_only_copies_between_devices_are_transfer(ms):
    class Slow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is known_before:
                ms(5 if args[1] == "meta" else 2)()
            return super().__torch_function__(function, types, args, kwargs or {})

    known_before, model = torch.Tensor.to, Model()
    with truelap.watch() as w:
        torch.nn.LazyLinear(2).to("cpu")  # which allows only the methods that it knows
        for x in loader(6):
            x.as_subclass(Slow).to("meta")
            x.as_subclass(Slow).to(torch.float64)
            model(x).backward()
    assert split(w.result) == {"transfer": 5, "other": 2}


def test_an_optimizer_that_raises_does_not_swallow_later_steps(ms):
    model, steps = Model(ms(4)), iter(range(99))
    optimizer = Optimizer(model, lambda: 1 / next(steps))
    with truelap.watch() as w:
        for x in loader(9):
            model(x).backward()
            with suppress(ZeroDivisionError):
                optimizer.step()
    assert (w.result.steps, split(w.result)) == (9, {"forward": 4})


def test_a_long_run_takes_little_room_and_keeps_its_sums(ms):
    entries, steps = [], 60_000
    line = session.Recorder(entries.append, lambda _: None, bool)
    for i in range(steps):
        line.next_step()
        line.step.note_backward()
        ms(900 if i == 50_000 else 1 + i % 2)()
    line.finish()
    journal = Journal()
    for entry in entries:
        journal.add(entry)
    run = summarise(journal, "long")
    assert len(entries) < 3500
    assert (run.steps, apart(run)["slow steps"]) == (steps, 1)
    assert (run.step.mean, run.step.median) == pytest.approx((1.5e-3, 1.5e-3), rel=0.01)
    assert len(run.step.samples) <= 1024


def test_laps(ms):
    @truelap.lap("outer")
    def body():
        with truelap.lap("inner"):
            ms(2)()
        ms(1)()

    body()
    with truelap.watch() as w:
        for i in range(300):
            body()
            with truelap.lap(f"lap {i}"):
                pass
    laps = w.result.laps
    assert (laps["outer"].median, laps["inner"].mean) == pytest.approx((3e-3, 2e-3), rel=1e-3)
    assert (len(laps["inner"].samples), len(laps)) == (300, 257)
    assert (w.result.step, codes(w.result)) == (None, {"no-steps"})
    with pytest.raises(TypeError, match="needs a name"):
        truelap.lap(body)
    with pytest.raises(TypeError, match=r"generator.*`with truelap.lap\('read'\):` inside"):
        truelap.lap("read")(lambda: (yield))


@pytest.mark.parametrize(
    ("holder", "name"),
    [(journal_writer.JournalWriter, "book"), (step_clock.StepClock, "next_step")],
)
def test_a_fault_in_truelap_never_stops_training(ms, monkeypatch, holder, name):
    model, done, original = Model(ms(1)), [], getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *a: 1 / 0 if len(done) > 5 else original(*a))
    with truelap.watch() as w:
        train(model, Optimizer(model), loader(12), lambda: done.append(1))
    assert (len(done), codes(w.result), w.result.steps) == (12, {"watch-failed"}, 5)


def test_pytorch_is_left_as_it_was_also_after_an_error(ms):
    def state():
        holders = torch.nn.Module, torch.Tensor, torch.utils.data.DataLoader, torch.amp.GradScaler
        hooks = dict(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks)
        return [dict(vars(holder)) for holder in (*holders, torch.distributed.ProcessGroup)], hooks

    model = Model(ms(1))
    optimizer, before, w = Optimizer(model), state(), truelap.watch()
    with pytest.raises(RuntimeError, match="shapes") as raised, w:
        train(model, optimizer, [X] * 5 + [torch.ones(5)])
    assert state() == before
    if sys.version_info >= (3, 11):  # before that, `raise` ignores a changed traceback
        assert not [entry for entry in raised.traceback if "watching/hooks" in str(entry.path)]
    assert (w.result.steps, w.result.ended) == (5, "by RuntimeError")


def test_misuse():
    with truelap.watch() as w:
        with pytest.raises(RuntimeError, match="running already"), truelap.watch():
            pass
        with pytest.raises(RuntimeError, match="has ended"):
            w.result  # noqa: B018
    assert (w.result.steps, w.result.verdict, codes(w.result)) == (0, "unknown", {"no-steps"})
