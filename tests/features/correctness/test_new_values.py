import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from truelap.features.correctness.new_values import FORCED, HALVED, ROTATED, changed, noise_like
from truelap.features.correctness.relative_error import compare_numbers

shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
indices = arrays("i8", shapes, elements=st.integers(0, 9))
floats = arrays("f4", (5, 3), elements=st.floats(-100, 100, width=32) | st.just(np.nan))


@given(indices, st.sampled_from([HALVED, ROTATED, FORCED]), st.booleans())
def test_indices_stay_in_range_and_offsets_in_order(values, refill, as_tensor):
    new = np.asarray(changed(torch.tensor(values) if as_tensor else values, "int64", refill))
    assert (new.shape, new.dtype) == (values.shape, values.dtype)
    assert (new >= 0).all()
    assert (new <= values.max(initial=0)).all()
    offsets = changed(np.sort(values, None), "int64", refill)
    assert (np.diff(offsets) >= 0).all()


@pytest.mark.parametrize("refill", [HALVED, ROTATED])
def test_domains_are_kept(refill):
    x = np.random.default_rng(0).random((6, 6))
    assert np.linalg.eigvalsh(new := changed(x @ x.T, "float64", refill)).min() > 0
    assert np.array_equal(new, new.T)
    assert not np.triu(changed(np.tril(x), "float64", refill), 1).any()
    for axis in (0, 1, None):
        assert np.allclose(changed(x / x.sum(axis, keepdims=True), "float64", refill).sum(axis), 1)
    assert set(changed(x.round(), "float64", refill).flat) == {0, 1}


def test_noise_is_the_same_in_every_framework():
    noise = noise_like(np.zeros((30, 30)), 1)
    assert np.array_equal(noise, noise_like(torch.zeros(30, 30), 1))
    assert (abs(noise.mean()) < 0.1, len(np.unique(noise))) == (True, 17)


@given(floats, floats)
def test_errors_are_the_same_in_pytorch_as_in_numpy(expected, actual):
    on_host = compare_numbers("x", expected, actual, 1e-3)
    in_torch = compare_numbers("x", torch.tensor(expected), torch.tensor(actual), 1e-3)
    assert (in_torch.ok, in_torch.nan_mismatches) == (on_host.ok, on_host.nan_mismatches)
    assert in_torch.relative_error == pytest.approx(on_host.relative_error)
