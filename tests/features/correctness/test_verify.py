import collections
import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import truelap
from tests.helpers import codes, words
from truelap.features.correctness.analysis import match
from truelap.features.correctness.matching import Limits
from truelap.introspect.outputs import outputs_of

verify = functools.partial(truelap.verify, devices="cpu", budget=0)
X = np.random.default_rng(0).standard_normal((40, 40)).astype("f4")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    parts: dict


@pytest.mark.parametrize("convert", [np.array, torch.tensor, jax.numpy.array])
def test_the_reference_is_really_float64(convert):
    batch = Batch({"pair": Pair(convert(X), [convert(X)]), "scale": 2})
    result = verify(lambda b: b.parts["pair"].left @ b.parts["pair"].right[0], batch)
    (row,) = result.rows
    assert (result.ok, result.reference) == (True, "float64 on the CPU")
    assert 1e-9 < row.relative_error < row.largest_error < 1e-5
    assert row.host_time.median > 0
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_tolerances_follow_the_dtype(dtype):
    x = torch.tensor(X).to(dtype)
    (row,) = verify(lambda x: x @ x, x).rows
    assert row.ok
    assert not verify(lambda x: x @ x * (1 + 30 * row.tolerance), x, reference=lambda x: x @ x).ok


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_modules_and_inputs_are_neither_moved_nor_changed(wrap, convert):
    layers = torch.nn.ReLU(True), torch.nn.Linear(40, 8), torch.nn.BatchNorm1d(8)
    model, x = torch.nn.Sequential(*layers), convert(X)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    result = verify(wrap(model), x)
    assert result.ok
    assert result.rows[0].relative_error > 0
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert np.array_equal(x, X)


def test_zeros_do_not_pass_for_tiny_values():
    result = verify(np.zeros_like, X * 1e-20, reference=lambda x: x)
    assert not result.ok
    assert result.rows[0].relative_error > 0.5


@pytest.mark.slow
def test_one_bad_element_among_many_is_found_and_plotted(tmp_path):
    expected = np.ones((3000, 1000), "f4")
    actual = expected.copy()
    actual[2999, 7] = -1
    result = verify(lambda: {"y": actual}, reference={"y": expected}, name="$a_$")
    assert result.rows[0].worst == "result['y'][2999, 7] is -1, not 1"
    assert (result.ok, max(result.rows[0].trace.errors)) == (False, 2)
    for name, start in (("p.png", b"\x89PNG"), ("p.svg", b"<?xml")):
        result.plot(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("fn", "shows"),
    [
        (lambda x: x.T[:5], "has shape (5, 40), not (40, 40)"),
        (lambda x: (x, x), "returns 2 outputs"),
        (lambda x: np.where(x == x[0, 1], np.nan, x), "one side only, in 1 element"),
        (lambda x: x.nothing, "raises AttributeError"),
    ],
)
def test_mismatches(fn, shows, tmp_path):
    result = verify(fn, X, reference=X)
    assert not result.ok
    assert shows in words(result)
    result.save(tmp_path / "v.json")
    assert truelap.load(tmp_path / "v.json") == [result]


def test_live_dropout_is_random_and_the_state_is_kept():
    state = torch.get_rng_state()
    result = verify(torch.nn.Dropout(), torch.tensor(X))
    assert (result.ok, codes(result)) == (False, {"random"})
    assert torch.equal(state, torch.get_rng_state())


def test_a_function_that_picks_its_gpu_is_told_which(gpu):
    def fn(x, device_id):
        gpu.work(1e-4)
        return np.asarray(x) + (device_id == 1)

    result = truelap.verify(fn, 1.0, device_arg="device_id", budget=0)
    verdicts = [(row.device, row.ok) for row in result.rows]
    assert verdicts == [("cpu", True), ("cuda:0", True), ("cuda:1", False)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch without a GPU")
def test_a_gpu_that_cannot_be_tried_is_named(gpu):
    result = truelap.verify(torch.neg, torch.ones(2), budget=0)
    assert (len(result.rows), list(result.skipped)) == (1, ["cuda:0", "cuda:1"])
    with pytest.raises(ValueError, match="cannot verify on cuda:1"):
        truelap.verify(torch.neg, torch.ones(2), devices=[1])


def test_a_reference_that_is_not_float64_says_so():
    assert "is float32 even from float64" in verify(lambda x: x.astype("f4"), X).reference


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: verify(lambda: None), "nothing that can be compared"),
        (lambda: verify(lambda: 1 / 0), "fails on the CPU in float64"),
        (lambda: verify(int, devices=[]), "devices is empty"),
        (lambda: verify(int, devices=["cuda:99"]), "no device 'cuda:99'"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        call()


values = arrays(st.sampled_from(["f2", "f8", "c8", "i8", "?"]), 4)


@given(values, values)
def test_any_arrays_agree_with_themselves_and_give_finite_errors(one, other):
    assert match(outputs_of(one), outputs_of(one), Limits().of).worst.ok
    found = match(outputs_of(one), outputs_of(other), Limits().of).worst
    assert 0 <= found.relative_error <= found.largest_error * 1.001 < np.inf


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("f4").min])
def test_a_mask_does_not_swamp_the_scale(fill):
    def masked(scores):
        return np.where(np.triu(X, 1) != 0, np.float32(fill), scores)

    assert verify(lambda x: masked(x @ x), X).ok
    assert not verify(lambda x: masked(x @ x * 1.001), X, reference=lambda x: masked(x @ x)).ok


def test_strides_are_kept():
    def ignores_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1))

    assert not verify(ignores_strides, torch.tensor(X)[:, ::2], reference=lambda x: x).ok


def test_optimizers_and_plain_objects_are_copied_with_their_model():
    class Trainer:
        def __init__(self):
            self.model = torch.nn.Linear(40, 1)
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)

        def __call__(self, x):
            self.optimizer.zero_grad()
            self.model(x).square().mean().backward()
            self.optimizer.step()
            return self.model.weight

    trainer, x = Trainer(), torch.tensor(X)
    before = trainer(x).detach().clone()
    assert verify(trainer, x).ok
    assert not verify(trainer, x, reference=before).ok
    assert torch.equal(trainer.model.weight, before)
    assert trainer.model.weight.grad is not None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript():
    scripted = torch.jit.script(torch.nn.Linear(40, 4))
    assert verify(scripted, torch.tensor(X)).rows[0].relative_error > 0
    assert scripted.weight.dtype == torch.float32


def test_what_shows_nothing_is_not_called_verified():
    assert not verify(lambda x: x * np.nan, X).ok
    assert "Nothing to check" in str(verify(np.exp, np.ones(3)))


def test_code_that_runs_only_on_a_gpu_does_not_fail_for_the_cpu(gpu):
    def raising_on_cpu(text, **options):
        def fn(x, index):
            if index < 0:
                raise ValueError(text)
            return x

        return truelap.verify(fn, np.ones(3), reference=np.ones(3), device_arg="index", **options)

    tritons = "Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)"
    assert (raising_on_cpu(tritons).ok, list(raising_on_cpu(tritons).skipped)) == (True, ["cpu"])
    assert not raising_on_cpu(tritons, devices=["cpu", "cuda:0"]).ok
    assert "it raises on cpu, but agrees with the reference on cuda:0" in words(raising_on_cpu("?"))
