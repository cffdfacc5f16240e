"""The finding slow-precision in `bench`, and in what is built on it."""

from functools import partial

from pytest import approx

import truelap
from tests.helpers import codes, words
from tests.trace.test_tensor_cores import FLOAT32, TF32


def product(gpu, kernel, host=0.0):
    def call():
        gpu.launch(6e-4, kernel)
        gpu.launch(4e-4, "relu")
        gpu.work(host)

    return call


def test_bench_gives_the_share_of_the_call(gpu):
    (finding,) = truelap.bench(product(gpu, FLOAT32)).findings
    assert (finding.code, finding.evidence) == ("slow-precision", {"share": approx(0.6, rel=0.02)})
    assert codes(truelap.bench(product(gpu, TF32))) == set()
    gpu.capability = "7.5"
    assert codes(truelap.bench(product(gpu, FLOAT32))) == set()


def test_not_if_the_gpu_waits_for_the_host(gpu):
    timing = truelap.bench(product(gpu, FLOAT32, host=1.6e-3))
    assert (timing.verdict, codes(timing)) == ("host-bound", set())


def test_the_kernels_of_several_gpus_are_not_added_up(gpu):
    def call():
        for device in ("cuda:0", "cuda:1"):
            gpu.launch(2e-4, FLOAT32, device=device)
            gpu.launch(8e-4, "relu", device=device)

    assert codes(truelap.bench(call)) == set()


def test_compare_says_it_once_unless_a_candidate_avoids_it(gpu):
    def times_said(other):
        slow = product(gpu, FLOAT32)
        result = truelap.compare({"a": slow, "b": slow, "c": other}, budget=0.5)
        return [finding.code for finding in result.findings].count("slow-precision")

    assert times_said(product(gpu, FLOAT32)) == 1
    assert times_said(product(gpu, FLOAT32, host=1.6e-3)) == 1
    assert times_said(partial(gpu.work, 1e-3)) == 1
    assert times_said(product(gpu, TF32)) == 0


def test_a_sweep_says_it_once_unless_a_candidate_avoids_it(gpu):
    def times_said(other):
        candidates = {"a": product(gpu, FLOAT32), "b": product(gpu, other)}
        return words(truelap.sweep(lambda n: candidates, n=[1, 2], budget=0.3)).count(
            "slow-precision"
        )

    assert [times_said(FLOAT32), times_said(TF32)] == [1, 0]
