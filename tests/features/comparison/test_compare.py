import itertools
import random

import numpy as np
import pytest
import torch
from pytest import approx

import truelap
from tests.helpers import codes, words
from truelap.measure import rounds


@pytest.fixture(autouse=True)
def _seeded_order(monkeypatch):
    monkeypatch.setattr(rounds, "_shuffler", random.Random(0))


def taking(cpu, seconds, result=None):
    return lambda *_: (cpu.work(seconds), result)[1]


def test_verdicts_against_the_band(cpu, tmp_path):
    factors = {"old": 1, "same": 1.005, "slow": 1.02, "fast": 0.5}
    result = truelap.compare({name: taking(cpu, 1e-4 * f) for name, f in factors.items()})
    assert {name: result[name].ratio.median for name in result} == approx(factors, rel=1e-3)
    assert [c.verdict for c in result.candidates[1:]] == ["equivalent", "slower", "faster"]
    assert (result.clock, result.findings) == ("wall", ())
    assert "slow is 2% slower than old; fast is 2.00x faster" in words(result)
    assert cpu.clock[0] < 0.5
    result.save(tmp_path / "c.json")
    assert truelap.load(tmp_path / "c.json") == [result]
    wide = truelap.compare({name: taking(cpu, 1e-4 * f) for name, f in factors.items()}, band=0.05)
    assert wide["slow"].verdict == "equivalent"


@pytest.mark.parametrize("drift", [1, -0.1])
def test_drift_and_noise_do_not_pick_a_winner(cpu, drift):
    noise = random.Random(1)

    def fn():
        cpu.work(1e-3 * (1 + drift * cpu.clock[0]) * noise.lognormvariate(0, 0.1))

    for _ in range(30):
        cpu.clock[0] = 0
        assert truelap.compare({"a": fn, "b": fn}, budget=0.5)["b"].verdict == "inconclusive"
        assert cpu.clock[0] < 0.55


def test_lead_in_calls_absorb_the_cost_of_switching(cpu):
    history = []

    def call(name, penalty):
        history.append(name)
        cpu.work(1e-4 * (penalty if set(history[-6:]) != {name} else 1))

    result = truelap.compare({"a": lambda: call("a", 1), "b": lambda: call("b", 3)})
    assert result["b"].verdict == "equivalent"


def test_too_slow_for_an_interval(cpu):
    result = truelap.compare({"a": taking(cpu, 1), "b": taking(cpu, 2)}, budget=1)
    assert result["b"].verdict == "inconclusive"
    assert "needs 15 rounds, or 45.0 s" in result.methods["stop"]


def test_a_cost_that_the_median_hides_is_named(cpu):
    calls = itertools.count()
    spiky = lambda: cpu.work(5e-5 if next(calls) % 7 else 2e-3)  # noqa: E731
    result = truelap.compare({"a": taking(cpu, 1e-4), "b": spiky})
    assert (result["b"].verdict, codes(result)) == ("faster", {"mean-differs"})
    assert result["b"].ratio.mean > 2


def test_a_small_difference_on_separate_arrays_may_be_placement(cpu):
    x, y = np.ones(1 << 16), np.ones(1 << 16)
    result = truelap.compare(
        {"a": lambda: cpu.work(1e-4 * x[0]), "b": lambda: cpu.work(103e-6 * y[0])}
    )
    assert codes(result) == {"placement"}


class TestClocks:
    def test_device_time_when_the_gpu_limits_the_speed(self, gpu):
        result = truelap.compare({"a": lambda: gpu.launch(1e-4), "b": lambda: gpu.launch(102e-6)})
        assert (result.clock, result["b"].verdict, result.findings) == ("device", "slower", ())
        assert result["b"].ratio.median == approx(1.02)
        assert not gpu.attached

    @pytest.mark.parametrize(
        ("clock", "verdict"),
        [(None, "slower"), ("device", "faster"), ("host", "slower"), ("pipelined", "slower")],
    )
    def test_a_faster_kernel_behind_slower_python(self, gpu, clock, verdict):
        candidates = {
            "a": lambda: gpu.launch(1e-4),
            "b": lambda: (gpu.work(3e-4), gpu.launch(5e-5)),
        }
        result = truelap.compare(candidates, clock=clock)
        assert (result.clock, result["b"].verdict) == (clock or "wall", verdict)
        assert codes(result) == {"clocks-disagree"}

    def test_cpu_code_against_gpu_code(self, gpu):
        candidates = {"cpu": taking(gpu, 1e-3), "gpu": lambda: gpu.launch(1e-4)}
        result = truelap.compare(candidates)
        assert (result.clock, result["gpu"].verdict) == ("wall", "faster")
        with pytest.raises(ValueError, match="cannot judge 'cpu': the call did no GPU work"):
            truelap.compare(candidates, clock="device")

    def test_events_stand_in_only_when_asked(self, gpu):
        gpu.traceable = False
        candidates = {"a": lambda: gpu.launch(1e-3), "b": lambda: gpu.launch(2e-3)}
        assert truelap.compare(candidates).clock == "wall"
        result = truelap.compare(candidates, clock="device")
        assert (result.clock, result["b"].ratio.median) == ("device", approx(2, rel=0.01))
        assert [finding.code for finding in result.findings] == ["tracing-unavailable"]

    def test_benchs_further_options(self, gpu):
        result = truelap.compare({n: lambda: gpu.launch(1e-3) for n in "ab"}, flops=1.9e11)
        assert result["b"].timing.verdict == "compute-bound"
        assert "b, by itself" in str(result)


class TestOutputs:
    X = np.linspace(1, 2, 50, dtype="f4")

    @pytest.mark.parametrize(
        ("old", "new", "same"),
        [
            (X, X * np.float32(1 + 2e-7), True),
            (X, torch.from_numpy(X), True),
            (X.astype("f2"), X, True),
            ([1, 2], (1, 2), True),
            ((1.0, 2.0), [1.0, 3.0], False),
            ({"a": X, "b": ["text", None]}, {"a": X, "b": ["text", None]}, True),
            (X * 1e-12, X * 0, False),
            (X, X[:-1], False),
            (X, np.where(X > 1.5, np.nan, X), False),
            (X, None, False),
            (None, X, False),
            (2**60, 2**60 + 1, False),
            ("a", "b", False),
        ],
    )
    def test_a_wrong_answer_is_no_speed_up(self, cpu, old, new, same):
        candidates = {"old": taking(cpu, 2e-3, old), "new": taking(cpu, 1e-3, new)}
        result = truelap.compare(candidates)
        assert codes(result) == (set() if same else {"outputs-differ"})
        assert (result["new"].verdict == "faster", "faster" in str(result), result.ok) == (
            same,
        ) * 3
        assert truelap.compare(candidates, check=False)["new"].verdict == "faster"

    def test_random_code_gets_the_same_numbers_and_leaves_the_state(self, cpu):
        state = torch.get_rng_state()
        result = truelap.compare({n: lambda: (cpu.work(1e-3), torch.rand(4)) for n in "ab"})
        assert result.methods["outputs"] == "agree"
        assert torch.equal(state, torch.get_rng_state())

    def test_a_result_in_a_shared_buffer_is_copied_at_once(self, cpu):
        out = np.zeros(3)
        result = truelap.compare(
            {v: lambda v=v: (cpu.work(1e-3), out.fill(v), out) for v in (1, 2)}
        )
        assert result["2"].outputs_differ

    def test_what_cannot_be_checked_is_said(self, cpu):
        calls = itertools.count()
        varying = truelap.compare({n: lambda: (cpu.work(1e-3), next(calls)) for n in "ab"})
        nothing = truelap.compare({n: taking(cpu, 1e-3) for n in "ab"})
        assert all(r.methods["outputs"].startswith("not checked") for r in (varying, nothing))

    def test_arguments_that_calls_write_to_are_not_shared_in_the_check(self, cpu):
        def outputs(old, new):
            candidates = {f: lambda *a, f=f: (cpu.work(1e-3), f(*a))[1] for f in (old, new)}
            return truelap.compare(candidates, np.ones(3), np.zeros(3)).methods["outputs"]

        assert outputs(lambda x, o: np.add(x, 1, out=o), lambda x, o: o) == "differ"
        assert outputs(lambda x, o: x.__iadd__(1), lambda x, o: x.__imul__(1)) == "differ"
        assert outputs(lambda x, o: o.fill(x[0]), lambda x, o: np.copyto(o, x)) == "agree"
        assert outputs(lambda x, o: o.fill(1), lambda x, o: None) == "differ"
        assert "very array" in outputs(lambda *_: self.X, lambda *_: self.X[:])
        assert "finite" in outputs(lambda x, o: x * np.nan, lambda x, o: o * np.nan)

    def test_output_left_unwritten_does_not_inherit_the_right_answer(self, cpu):
        def half():
            cpu.work(1e-3)
            out = np.empty(50, "f4")
            out[:25] = 2 * self.X[:25]
            return out

        assert not truelap.compare(
            {"all": lambda: (cpu.work(1e-3), 2 * self.X)[1], "half": half}
        ).ok

    def test_work_in_place_is_checked_through_setup(self):
        candidates = {"sort": list.sort, "reverse": list.reverse}
        assert not truelap.compare(candidates, setup=lambda: ([2, 3, 1],), budget=0.02).ok
        assert "input-mutated" in codes(truelap.compare(candidates, [2, 3, 1], budget=0.02))


@pytest.mark.parametrize("after", [0, 400])
@pytest.mark.parametrize(
    ("error", "kind"),
    [(ZeroDivisionError("x"), ZeroDivisionError), (OSError(2, "gone"), RuntimeError)],
)
def test_a_candidate_that_raises_is_named(cpu, after, error, kind):
    calls = itertools.count()

    def fails():
        cpu.work(1e-4)
        if next(calls) >= after:
            raise type(error)(*error.args)

    with pytest.raises(kind, match=r"^candidate 'new': .*(x|gone)$"):
        truelap.compare({"old": taking(cpu, 1e-4), "new": fails})


@pytest.mark.parametrize(
    ("candidates", "options", "cause"),
    [
        ({"a": int}, {}, "at least two"),
        ([int, int], {}, "two candidates are named 'int'"),
        (int, {}, "must be a dict"),
        ({"a": int, "b": 3}, {}, "candidate 'b' must be callable"),
        ([int, float], {"band": 5}, "0.01 for 1%"),
        ([int, float], {"clock": "gpu"}, "wall, host"),
        ([int, float], {"buget": 1}, "buget"),
    ],
)
def test_bad_input(candidates, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        truelap.compare(candidates, **options)


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="no option 'dim'"):
        truelap.compare({"a": int, "b": int}, dim=1)
