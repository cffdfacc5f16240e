"""What the check of `compare` says, and what it leaves behind."""

import collections
import datetime
import functools
import io
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import torch

import truelap
from benchmarks.wrong_pairs import replaying
from tests.helpers import codes, run_truelap, words


@pytest.fixture
def compare(cpu):
    """Compares two functions, of which the second takes half the time."""

    def taking(seconds, fn):
        return lambda *args: (cpu.work(seconds), fn(*args))[1]

    def run(old, new, *args, **options):
        return truelap.compare(
            {"old": taking(2e-3, old), "new": taking(1e-3, new)}, *args, **options
        )

    return run


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


class TestNewValues:
    @pytest.mark.parametrize(
        "convert", [torch.clone, np.asarray, jax.numpy.asarray, torch.Tensor.tolist]
    )
    def test_a_replay_is_caught_in_every_framework(self, compare, convert):
        def double(x):
            return np.asarray(x) * 2

        result = compare(double, replaying(double, len), convert(randn(40)))
        assert (result.ok, result["new"].replays) == (False, True)
        assert "after timing, with the inputs halved" in words(result)

    def test_a_replay_of_a_captured_jax_array(self, compare):
        x = jax.numpy.asarray(randn(40))
        stored = {}

        def replay():
            return stored.setdefault(x.shape, x * 2)

        assert not compare(lambda: x * 2, replay).ok

    def test_work_that_is_done_only_for_unseen_values(self, cpu):
        def slow(x):
            cpu.work(2e-3)
            return x * 2

        quick = replaying(slow, lambda x: x.tobytes())
        result = truelap.compare(
            {"old": slow, "new": lambda x: (cpu.work(1e-5), quick(x))[1]}, np.ones(9)
        )
        assert (result.ok, result["new"].verdict) == (False, "inconclusive")
        assert result.findings[0].evidence["slow_call"] == pytest.approx(2e-3, rel=0.1)

    def test_a_baseline_that_replays_is_blamed(self, compare):
        result = compare(replaying(torch.exp, id), torch.exp, randn(9))
        assert (result.ok, result["new"].replays) == (False, False)
        assert "the result of old ignored the change" in words(result)

    def test_the_users_values_and_gradients_are_put_back(self, compare):
        model, x, data = torch.nn.Linear(4, 2), randn(3, 4), [3.5, 1.5, 2.5]
        model(x).sum().backward()
        optimizer = torch.optim.Adam(model.parameters())
        gradient, pending = model.weight.grad, model(x).square().sum()
        before = [tensor.detach().clone() for tensor in (x, model.weight, gradient)]

        def step(x, data):
            optimizer.zero_grad()
            model(x * data[0]).sum().backward()
            data.sort()

        assert compare(step, step, x, data).outputs == "agree"
        assert all(map(torch.equal, before, (x, model.weight, model.weight.grad)))
        assert (model.weight.grad is gradient, data) == (True, [3.5, 1.5, 2.5])
        pending.backward()  # which autograd refuses once it has seen a saved tensor change

    def test_values_are_put_back_after_an_interruption(self, compare):
        x, given = randn(9), randn(9)

        def interrupted(x):
            if not torch.equal(x, given):
                raise KeyboardInterrupt
            return x + 1

        with pytest.raises(KeyboardInterrupt):
            compare(lambda x: x + 1, interrupted, x)
        assert torch.equal(x, given)

    @pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
    @pytest.mark.parametrize("mode", ["r", "r+"])
    @pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
    def test_a_mapped_file_is_never_written(self, compare, tmp_path, mode, convert):
        path = tmp_path / "x.npy"
        np.save(path, randn(2000).numpy())
        saved = path.read_bytes()

        def watchful(x):
            assert path.read_bytes() == saved
            return x * 2

        x = convert(np.load(path, mmap_mode=mode))
        assert compare(watchful, lambda x: x + x, x).outputs == "agree"
        assert not compare(watchful, replaying(watchful, len), x).ok

    def test_setup_with_a_generator_of_its_own(self, compare):
        generator = np.random.default_rng(0)
        options = {"setup": lambda: (generator.random(50),)}
        assert compare(np.sort, lambda x: (x.sort(), x)[1], **options).outputs == "agree"
        assert not compare(np.sort, np.copy, **options).ok

    def test_values_that_the_baseline_refuses_are_no_fault(self, compare):
        x = randn(9)

        def strict(y):
            assert torch.equal(y, randn(9))
            return y + 1

        result = compare(strict, lambda y: y + 1, x)
        assert (result.ok, result.outputs) == (True, "partly checked")
        assert "old refuses them" in words(result)

    @pytest.mark.slow
    def test_statements_on_the_command_line(self):
        setup = "import numpy as np; x = np.random.rand(99); memo = {}"
        status, shown, _ = run_truelap(
            "time", "-s", setup, "np.exp(x)", "memo.setdefault(0, np.exp(x))", "--budget", "0.1"
        )
        assert (status, "cached-result" in shown) == (1, True)


class TestLowerPrecision:
    @pytest.mark.parametrize(
        ("new", "precision"),
        [
            (lambda x: (x @ x).half(), "float16"),
            (lambda x: (x.bfloat16() @ x.bfloat16()).float() + 1e-9, "bfloat16"),
            (torch.autocast("cpu")(lambda x: x @ x), "bfloat16"),
            (lambda x: (x.numpy() @ x.numpy()).astype("f2").astype("f4"), "float16"),
        ],
    )
    def test_it_keeps_its_verdict_and_needs_accepting(self, compare, new, precision, tmp_path):
        result = compare(lambda x: x @ x, new, randn(32, 32))
        (finding,) = result.findings
        assert (finding.code, finding.evidence["precision"]) == ("lower-precision", precision)
        assert (result.ok, result["new"].verdict) == (False, "faster")
        assert f"2.00x faster than old, but in {precision}" in words(result)
        result.save(tmp_path / "c.json")
        assert truelap.load(tmp_path / "c.json") == [result]
        tolerance = finding.evidence["tolerance"]
        accepted = compare(lambda x: x @ x, new, randn(32, 32), tolerance=tolerance)
        assert (accepted.outputs, tolerance <= 0.02) == ("agree", True)

    @pytest.mark.parametrize(
        "new",
        [
            lambda x: (x @ x * 1.2).bfloat16(),
            lambda x: (x @ x).bfloat16().index_fill(0, torch.tensor(3), 0),
            replaying(lambda x: (x @ x).bfloat16(), id),
            lambda x: x @ x * 1.001,
        ],
    )
    def test_a_fault_does_not_hide_behind_it(self, compare, new):
        found = codes(compare(lambda x: x @ x, new, randn(32, 32)))
        assert ("outputs-differ" in found, "lower-precision" in found) == (True, False)

    def test_a_sweep_keeps_the_verdict_and_fails(self, cpu):
        def make(n):
            x = randn(n)
            return {
                "a": lambda: (cpu.work(2e-3), x / 3),
                "b": lambda: (cpu.work(1e-3), x.half() / 3),
            }

        result = truelap.sweep(make, n=[64])
        assert (result.ok, result.rows[1].verdict) == (False, "faster")
        assert "lower-precision" in result.rows[1].codes


class TestMessages:
    def test_different_things_still_get_a_ratio(self, compare):
        text = words(compare(torch.sin, torch.cos, randn(9)))
        assert "new takes 0.500x the time of old, which is no speed-up" in text
        assert "--no-check" in text

    def test_the_limit_that_failed_is_shown(self, compare):
        x = np.ones(10_000, "f4")
        text = words(compare(np.copy, lambda x: x + (np.arange(len(x)) == 7) * np.float32(1e-3), x))
        assert "1.0e-03, where one element is allowed 2.0e-04" in text
        assert "1.0e-03 on average, where 2.0e-05" in words(
            compare(np.copy, lambda x: x * 1.001, x)
        )


class Record:
    def __init__(self, **parts):
        vars(self).update(parts)


class Other(Record):
    pass


class TestWhatCannotBeCompared:
    @pytest.mark.parametrize(
        ("old", "new", "named"),
        [
            (io.BytesIO(b"a"), io.BytesIO(b"b"), "result[1] is"),
            (iter([1]), iter([2]), "result[1] is a lazy iterator"),
            (object(), object(), "result[1] is of type object"),
            (Record(size=1), Other(size=1), "type(result[1])"),
            (Record(seconds=1.5), Record(seconds=2.5), "result[1].seconds differs"),
            (pd.Series([1.0]), np.ones(1), "result[1].index is in only one"),
        ],
    )
    def test_it_is_named(self, compare, old, new, named):
        result = compare(lambda: (np.ones(2), old), lambda: (np.ones(2), new))
        assert (result.outputs, result.ok, codes(result)) == (
            "partly checked",
            True,
            {"partly-checked"},
        )
        assert named in words(result)

    @pytest.mark.parametrize(
        "make",
        [
            lambda n: Record(inner=Record(values=np.full(2, n))),
            lambda n: datetime.date(2020, 1, n),
            lambda n: (torch.int8, torch.int16)[n - 1],
            lambda n: pd.Series([1, 2], index=[n, 9]),
            lambda n: pd.DataFrame({"name": ["a", None], f"column {n}": [1.0, np.nan]}),
            lambda n: np.ma.masked_equal([1, 2], n),
        ],
    )
    def test_what_can_be_compared_is(self, compare, make):
        outputs = [compare(lambda: make(1), functools.partial(make, n)).outputs for n in (1, 2)]
        assert outputs == ["agree", "differ"]

    def test_a_stream_that_the_calls_used_up(self, compare):
        result = compare(lambda f: f.read(), lambda f: f.read(9), io.BytesIO(b"x" * 99))
        assert result.outputs == "partly checked"
        assert "argument 1 is a stream" in words(result)

    def test_a_part_that_varies_hides_no_other(self, compare):
        calls = itertools.count()
        same = compare(lambda: (next(calls), np.ones(2)), lambda: (next(calls), np.ones(2)))
        assert (same.outputs, "result[0] is something else" in words(same)) == (
            "partly checked",
            True,
        )
        assert not compare(lambda: (next(calls), np.ones(2)), lambda: (next(calls), np.zeros(2))).ok

    def test_gradients_of_parameters_that_were_merged(self, compare):
        left, right = (randn(4, n).requires_grad_() for n in (2, 3))
        both = torch.cat([left, right], 1).detach().requires_grad_()
        result = compare(
            lambda x: (loss := (x @ left).sum() + (x @ right).sum(), loss.backward())[0],
            lambda x: (loss := (x @ both).sum(), loss.backward())[0],
            randn(5, 4),
        )
        assert (result.outputs, "has no counterpart" in words(result)) == ("partly checked", True)


def trainer(make=torch.optim.AdamW, steps=True, zeroes=True):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = make(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.0)

    def step(x):
        if zeroes:
            optimizer.zero_grad()
        (loss := model(x).square().sum()).backward()
        if steps:
            optimizer.step()
        scheduler.step()
        return loss

    return step, optimizer


@pytest.mark.filterwarnings("ignore:Detected call of")
class TestTraining:
    def test_optimizers_and_schedulers_start_afresh_and_are_put_back(self, compare):
        (old, optimizer), (new, _) = trainer(torch.optim.Rprop), trainer(torch.optim.Rprop)
        assert compare(old, new, randn(3, 4)).outputs == "agree"
        assert (optimizer.param_groups[0]["lr"], dict(optimizer.state)) == (0.01, {})

    @pytest.mark.parametrize(
        "fault",
        [
            {"steps": False},
            {"zeroes": False},
            {"make": functools.partial(torch.optim.AdamW, betas=(0.1, 0.2))},
        ],
    )
    def test_faults_that_a_first_or_a_late_step_hides(self, compare, fault):
        assert not compare(trainer()[0], trainer(**fault)[0], randn(3, 4)).ok

    def test_running_statistics_and_inputs_that_are_left_otherwise(self, compare):
        norms = (torch.nn.BatchNorm1d(4, track_running_stats=tracks) for tracks in (True, False))
        for old, new in (norms, (lambda x: x.abs().sum(), lambda x: x.abs_().sum())):
            assert compare(old, new, randn(9, 4)).outputs == "partly checked"

    def test_an_argument_that_grows_is_put_back(self, compare):
        def extend(cache):
            cache.keys = torch.cat([cache.keys, cache.keys[:1]])
            return cache.keys.sum()

        cache = Record(keys=randn(5))
        assert (compare(extend, extend, cache).outputs, len(cache.keys)) == ("agree", 5)


@pytest.mark.parametrize("steps", [torch.arange(8), torch.full((8,), 500)])
def test_a_stale_table_of_integers_beside_fresh_floats(compare, steps):
    table = replaying(torch.sin, len)
    assert not compare(lambda x, t: x * t.sin(), lambda x, t: x * table(t), randn(8), steps).ok


def test_code_with_a_narrower_domain_can_be_checked_on_the_given_values(compare):
    x = randn(99)
    x = (x - x.mean()) / x.std()
    pair = lambda x: x / x.std(), torch.clone
    assert 'check="given"' in words(compare(*pair, x))
    assert compare(*pair, x, check="given").methods["outputs"] == "agree: on the given values"
    assert not compare(torch.sin, torch.cos, x, check="given").ok


def test_random_keys_and_named_tuples(compare):
    assert (
        compare(jax.random.split, jax.jit(jax.random.split), jax.random.key(0)).outputs == "agree"
    )
    one, other = (collections.namedtuple("Stats", names) for names in ("mean std", "std mean"))
    assert not compare(lambda: one(1.0, 2.0), lambda: other(1.0, 2.0)).ok
    assert compare(lambda: one(1.0, 2.0), lambda: (1.0, 2.0)).outputs == "agree"
