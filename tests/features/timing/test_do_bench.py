import inspect
import itertools
import random
from types import SimpleNamespace

import pytest
from pytest import approx

import truelap


def test_signature_is_tritons():
    defaults = {k: p.default for k, p in inspect.signature(truelap.do_bench).parameters.items()}
    assert list(defaults.items())[1:] == [
        ("warmup", 25),
        ("rep", 100),
        ("grad_to_none", None),
        ("quantiles", None),
        ("return_mode", "mean"),
    ]


def test_returns_milliseconds_of_device_time(gpu):
    lengths = itertools.cycle([1e-4, 1e-4, 4e-4])

    def do_bench(**options):
        return truelap.do_bench(lambda: (gpu.work(1e-3), gpu.launch(next(lengths))), **options)

    assert do_bench() == approx(0.2)
    assert [do_bench(return_mode=m) for m in ("min", "median", "max")] == approx([0.1, 0.1, 0.4])
    assert sorted(do_bench(return_mode="all")) == approx([0.1] * 8 + [0.4] * 4)
    assert do_bench(quantiles=(0.5, 0.2, 0.8)) == approx([0.1, 0.1, 0.4])
    assert do_bench(quantiles=[1]) == approx(0.4)


def test_each_sampled_call_has_a_cold_cache_and_no_gradient(gpu):
    tensor, seen = SimpleNamespace(grad=1), []

    def fn():
        seen.append((tensor.grad, gpu.flushes))
        tensor.grad = 1
        gpu.launch(1e-5)

    truelap.do_bench(fn, grad_to_none=iter([tensor]))
    assert seen == [(None, i) for i in range(len(seen))]


@pytest.mark.parametrize(("call", "most"), [(1e-4, 0.005), (0.02, 0.02 + 0.125)])
def test_time_arguments_are_upper_limits(gpu, call, most):
    assert truelap.do_bench(lambda: gpu.launch(call)) == approx(1e3 * call)
    assert gpu.clock[0] <= most


def test_sampling_goes_on_while_the_gpu_speeds_up(gpu):
    def fn():
        gpu.launch(1e-4 * max(1, 2 - gpu.clock[0] / 0.01))

    assert truelap.do_bench(fn, return_mode="median") == approx(0.1, rel=0.02)


def test_noisy_kernels_get_more_samples_but_still_a_quick_answer(gpu):
    noise = random.Random(0)
    quiet = truelap.do_bench(lambda: gpu.launch(1e-5), return_mode="all")
    began = gpu.now()
    noisy = truelap.do_bench(lambda: gpu.launch(noise.uniform(0.9e-5, 1.1e-5)), return_mode="all")
    assert len(noisy) > 2 * len(quiet)
    assert gpu.now() - began < 0.007


def test_cpu_code_gets_wall_time(gpu):
    assert truelap.do_bench(lambda: gpu.work(1e-3)) == approx(1.0, rel=0.01)


def test_it_warns_when_only_wall_time_can_be_had(gpu):
    gpu.traceable = False
    with pytest.warns(RuntimeWarning, match="returns wall time: another profiler"):
        milliseconds = truelap.do_bench(lambda: (gpu.launch(1e-3), gpu.synchronize()))
    assert milliseconds == approx(1.0, rel=0.02)


@pytest.mark.parametrize("options", [{"rep": -1}, {"return_mode": "mode"}, {"quantiles": [50]}])
def test_bad_options_are_refused_before_any_call(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        truelap.do_bench(lambda: 1 / 0, **options)
