"""The checks of `compare` and `verify` on data that lives on the GPU."""

import pytest
import torch

import truelap
from tests.features.correctness.custom_gradient import product
from tests.helpers import codes, words

pytest.importorskip("triton")
pytest.importorskip("cupy")
pytest.importorskip("torchvision")


def gpu_pair_names():
    from benchmarks import checks, gpu_pairs

    both = checks.HONEST | checks.WRONG
    return [name for name in both if both[name].__module__ == gpu_pairs.__name__]


@pytest.mark.parametrize("name", gpu_pair_names())
def test_pairs_that_need_a_gpu(name):
    from benchmarks.checks import HONEST, WRONG, compared, flags

    result = compared((HONEST | WRONG)[name], "cuda", budget=0.1)
    assert (result.ok, not flags(result)) == (name in HONEST,) * 2, result


def test_autocast_is_accepted_by_the_tolerance_that_it_is_told():
    from torchvision.models import resnet18

    model, x = resnet18().cuda().eval(), torch.randn(8, 3, 224, 224, device="cuda")
    candidates = {"plain": model, "autocast": torch.autocast("cuda", torch.bfloat16)(model)}
    result = truelap.compare(candidates, x, budget=0.3)
    assert (result.ok, result["autocast"].lower_precision) == (False, "bfloat16"), result
    tolerance = result.findings[0].evidence["tolerance"]
    assert truelap.compare(candidates, x, budget=0.3, tolerance=tolerance).outputs == "agree"


def test_tf32_is_named_in_pytorch_and_in_triton():
    from benchmarks.checks import WRONG, compared
    from benchmarks.gpu_pairs import triton_product

    x = torch.randn(64, 64, device="cuda")
    in_triton = truelap.compare(
        {"first": torch.mm, "second": triton_product}, x, x.T.contiguous(), budget=0.1
    )
    for result in (in_triton, compared(WRONG["unannounced tf32"], "cuda")):
        assert result["second"].lower_precision == "TF32", result


@pytest.mark.parametrize("factor", [1, 1.01])
def test_the_backward_pass_on_the_gpu(factor):
    function = product(lambda incoming, x: incoming * x * (factor if x.is_cuda else 1))
    x, y = torch.randn(2, 1000)
    result = truelap.verify(function, x, y, reference=torch.mul, budget=0.02)
    assert [row.ok for row in result.rows] == [True, factor == 1], result
    assert ("the gradient of argument 2[" in words(result)) == (factor != 1)


def test_a_roofline_from_part_of_the_work_says_so():
    from benchmarks.gpu_pairs import triton_softmax

    x = torch.randn(65536, 1024, device="cuda")
    timing = truelap.bench(lambda: triton_softmax(x)[:64].sum(), explain=True)
    assert "only part of the work" in timing.methods["roofline"]
    assert "_softmax_rows" in timing.methods["roofline"]
    assert not (timing.roofline and timing.roofline.memory)
    whole = truelap.bench(lambda: x.softmax(1)[:64].sum(), explain=True)
    assert ("part of" not in whole.methods["roofline"], whole.verdict) == (True, "memory-bound")


def test_a_rate_far_above_the_ceiling_is_taken_for_a_cached_result():
    x = torch.randn(64, 64, device="cuda")
    assert "cached-result" in codes(truelap.bench(torch.clone, x, flops=2 * 8192**3))
