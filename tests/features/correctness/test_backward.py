"""`verify` on gradients, and on code that replays its results."""

import functools

import jax
import numpy as np
import pytest
import torch

import truelap
from benchmarks.wrong_pairs import replaying
from tests.features.correctness.custom_gradient import product
from tests.helpers import codes, words

verify = functools.partial(truelap.verify, devices="cpu", budget=0)
X, Y = torch.randn(2, 12, 12, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("reference", [torch.mul, None])
@pytest.mark.parametrize("asked", [True, False])
@pytest.mark.parametrize(
    "wrong", [lambda g, x: 2 * g * x, lambda g, x: x, lambda g, x: g.T * x, lambda g, x: 0 * x]
)
def test_the_input_with_the_wrong_gradient_is_named(reference, asked, wrong):
    x, y = (t.clone().requires_grad_(asked) for t in (X, Y))
    right = verify(product(torch.mul), x, y, reference=reference)
    assert (right.ok, right.backward) == (True, "the gradients agree for argument 1 and 1 more")
    result = verify(product(wrong), x, y, reference=reference)
    assert (result.ok, "the gradient of argument 2" in words(result)) == (False, True)
    assert (x.grad, y.requires_grad) == (None, asked)


@pytest.mark.parametrize("asked", [True, False])
def test_a_missing_gradient_is_wrong_only_if_it_is_asked_for(asked):
    result = verify(
        product(lambda *_: None), X, Y.clone().requires_grad_(asked), reference=torch.mul
    )
    assert result.ok != asked


@pytest.mark.parametrize("asked", [True, False])
def test_a_function_without_a_backward_pass(asked):
    result = verify(
        lambda x: x.detach() * 2, X.clone().requires_grad_(asked), reference=lambda x: x * 2
    )
    assert (result.ok, result.backward) == (True, "not checked: the result is not differentiable")
    assert codes(result) == ({"partly-checked"} if asked else set())


def test_a_straight_through_gradient_is_not_held_to_the_slope():
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.round())
        backward = staticmethod(lambda _, incoming: incoming)

    assert verify(Round.apply, X).ok


@pytest.mark.parametrize("factor", [1, 2])
def test_a_custom_rule_in_jax(factor):
    sine = jax.custom_vjp(lambda x: jax.numpy.sin(x))
    sine.defvjp(lambda x: (jax.numpy.sin(x), x), lambda x, g: (factor * g * jax.numpy.cos(x),))
    assert verify(sine, jax.numpy.array(X), reference=jax.numpy.sin).ok == (factor == 1)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_step_that_returns_nothing_is_judged_by_its_gradients(factor):
    x = X.clone().requires_grad_()
    result = verify(
        lambda x: (factor * x**2).sum().backward(), x, reference=lambda x: (x * x).sum().backward()
    )
    assert result.ok == (factor == 1)


def test_the_gradient_of_a_bias_before_a_normalisation_is_only_noise():
    model = torch.nn.Sequential(torch.nn.Linear(12, 8), torch.nn.BatchNorm1d(8))
    result = verify(model, X)
    assert (result.ok, result.findings) == (True, ())


@pytest.mark.parametrize("key", [id, torch.Tensor.data_ptr, len])
@pytest.mark.parametrize("reference", [None, torch.exp, X.exp()])
def test_a_replay_is_not_verified(key, reference, tmp_path):
    result = verify(replaying(torch.exp, key), X, reference=reference)
    assert (result.ok, result.rows[0].cause) == (False, "cached-result")
    result.save(tmp_path / "v.json")
    assert truelap.load(tmp_path / "v.json") == [result]


def test_what_cannot_be_compared_is_not_called_verified():
    result = verify(lambda x: (np.exp(x), object()), X.numpy())
    assert "Partly verified" in words(result)
    assert "result[1] is of type object" in words(result)


def test_autocast_is_told_its_tolerance():
    fn = torch.autocast("cpu")(lambda x: (x @ x).to(x.dtype))
    result = verify(fn, X)
    assert (result.ok, result.rows[0].cause) == (False, "lower-precision")
    assert verify(fn, X, tolerance=result.findings[0].evidence["tolerance"]).ok


@pytest.mark.parametrize("reference", [torch.mul, None])
@pytest.mark.parametrize("conjugate", [torch.conj, torch.clone])
def test_complex_gradients(conjugate, reference):
    z = torch.complex(X, Y)
    fn = product(lambda incoming, x: incoming * conjugate(x))
    assert verify(fn, z, torch.ones_like(z), reference=reference).ok == (conjugate is torch.conj)
