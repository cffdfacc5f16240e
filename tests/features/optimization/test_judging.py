"""The proof's rules, on made-up runs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truelap.features.optimization.proof.judging import ROUNDING, error_of, judge
from truelap.features.optimization.proof.sketches import Quantity, nudge, sketch

BATCH, LAYER, RESULT, GRADIENT, UPDATE, STATE = Quantity
BFLOAT16 = ROUNDING["bfloat16"]
NAMES = {"x": BATCH, "a": LAYER, "b": LAYER, "c": LAYER, "out": RESULT}
NAMES |= {"g1": GRADIENT, "g2": GRADIENT, "g3": GRADIENT, "step": UPDATE}


def values(seed, size=5000):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def run(seed, errors=None, scales=None, usual=0.0):
    """One step, each of whose arrays is turned by its relative error, and keeps its size."""
    step = {}
    for place, (name, kind) in enumerate(NAMES.items()):
        error = (errors or {}).get(name, 0.0 if kind == BATCH else usual)
        mixed = (1 - error**2 / 2) * values(place) + error * (1 - error**2 / 4) ** 0.5 * values(
            seed + place
        )
        step[kind, name] = sketch(mixed * (scales or {}).get(name, 1))
    return [step]


def ruling(nudged, version, scales=None, original=None):
    runs = run(100, nudged, original, BFLOAT16), run(200, version, scales or original, BFLOAT16)
    return judge(run(0, scales=original), *runs, BFLOAT16, "bfloat16")


@given(st.integers(0, 99), st.sampled_from([3000, 251 * 7, 1_100_000]), st.floats(1e-4, 1))
def test_sketches_are_as_far_apart_as_their_arrays(seed, size, error):
    one = values(seed, size) + seed % 3
    other = one + error * values(seed + 100, size)
    real = ((one - other).norm() / one.norm()).item()
    assert error_of(sketch(one), sketch(other)) == pytest.approx(real, rel=0.3)


def test_a_sketch_sees_every_element_and_no_layout():
    image = values(0, 2 * 3 * 50 * 50).view(2, 3, 50, 50)
    assert not error_of(sketch(image), sketch(image.to(memory_format=torch.channels_last)))
    for place in range(0, image.numel(), 997):
        (other := image.clone()).view(-1)[place] += 1
        assert error_of(sketch(image), sketch(other)) > 1e-3


def test_twin_weights_are_nudged_apart():
    one, other = values(0), values(0)
    nudge(one, 1e-3, 1), nudge(other, 1e-3, 2)
    assert (one / values(0) - 1).abs().tolist() == pytest.approx([1e-3] * 5000, rel=0.01)
    assert 0.4 < (one == other).float().mean() < 0.6


DEEP = {"a": 0.02, "b": 0.08, "c": 0.2, "out": 0.3, "g1": 1.3, "g2": 1.3, "g3": 1.3, "step": 1.3}


def test_the_same_error_passes_or_fails_by_the_programs_own_sensitivity():
    assert ruling({}, {}) == ruling({}, {"g2": 0.01})
    assert "g2 is off by" in ruling({}, {"g2": 0.1}).fault
    assert ruling({"g2": 0.05}, {"g2": 0.1}).fault is None


def test_further_nudges_can_excuse_a_gradient_but_no_first_result():
    further = [run(300, {"g2": 0.1, "out": 0.1})]
    for name, is_excused in (("g2", True), ("out", False)):
        runs = run(0), run(100, usual=BFLOAT16), run(200, {name: 0.1})
        assert judge(*runs, BFLOAT16).may_be_luck == is_excused
        assert (judge(*runs, BFLOAT16, further=further).fault is None) == is_excused


def test_a_deep_network_passes_and_what_was_dull_is_named():
    assert (ruling(DEEP, DEEP).fault, ruling(DEEP, DEEP).dull) == (None, ("out", "g1", "g2", "g3"))


@pytest.mark.parametrize("scale", [0, 0.5, 2])
def test_a_gradient_of_the_wrong_size_fails_even_there(scale):
    assert "g1 is" in ruling(DEEP, DEEP, {"g1": scale}).fault


def test_cancellation_fails_though_it_is_within_the_programs_sensitivity():
    errors = {"c": 0.3, "out": 0.3}
    assert "most of it in c" in ruling(errors, errors).fault


def test_another_batch_fails_however_near():
    assert "x is other data" in ruling({}, {"x": 1e-6}).fault


def test_a_program_whose_data_is_not_repeatable_proves_nothing():
    assert "seed its data" in ruling({"x": 1, **DEEP}, DEEP).fault


def test_a_gradient_that_is_truly_zero_may_be_noise_but_no_more():
    noise = {"nudged": {"g1": 1.4}, "version": {"g1": 1.4}, "original": {"g1": 1e-8}}
    assert ruling(**noise, scales={"g1": 1e-3}).fault is None
    assert "g1 should be zero" in ruling(**noise, scales={"g1": 0.5}).fault


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda step: step.pop((GRADIENT, "g1")), "g1 is missing"),
        (lambda step: step.update({(GRADIENT, "new"): sketch(values(0))}), "new is there"),
        (lambda step: step.update({(RESULT, "out"): sketch(values(4) / 0)}), "out overflows"),
        (lambda step: step.update({(RESULT, "out"): sketch(values(4)[1:])}), "shape (4999,)"),
        (lambda step: step.update({(UPDATE, "step"): sketch(values(8) * 1.1)}), "step is off by"),
    ],
)
def test_faults_in_a_later_step(change, fault):
    original, version = run(0) + run(0), run(0) + run(0)
    change(version[1])
    found = judge(original, original, version, ROUNDING["float32"]).fault
    assert (found.startswith("in step 2"), fault in found) == (True, True)


def test_a_run_with_nothing_finite_or_too_few_steps_does_not_pass():
    nothing = [{(RESULT, "out"): sketch(values(0) / 0)}]
    assert "no finite result" in judge(nothing, nothing, nothing, BFLOAT16).fault
    assert "ends after" in judge(run(0) * 2, run(0) * 2, run(0), BFLOAT16).fault
