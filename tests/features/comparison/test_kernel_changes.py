from dataclasses import replace

import truelap
from tests.helpers import words
from truelap.features.comparison.kernel_changes import shifts


def launching(gpu, *kernels):
    def call():
        for name, microseconds in kernels:
            gpu.launch(microseconds / 1e6, name)

    return call


def compared(gpu, *candidates):
    named = {f"v{i}": launching(gpu, *kernels) for i, kernels in enumerate(candidates)}
    return truelap.compare(named, budget=0.5)


def test_kernels_that_came_went_or_changed_are_listed_by_their_change(gpu):
    old = [("gemm", 900), ("add", 50), ("add", 50), ("relu", 70), ("norm", 200), ("tiny", 3)]
    new = [("gemm", 930), ("add", 50), ("fused", 20), ("norm", 400), ("tiny", 6)]
    table = words(compared(gpu, old, new)).partition("Kernels that differ, ")[2]
    assert table.startswith(
        "from v0 to v1 count before after change "
        "norm 1 200 µs 400 µs +200 µs "
        "relu 1 to 0 70.0 µs - -70.0 µs "
        "add 2 to 1 100 µs 50.0 µs -50.0 µs "
        "fused 0 to 1 - 20.0 µs +20.0 µs By "
    )


def test_the_paired_rounds_overrule_a_difference_between_the_short_runs(gpu):
    result = compared(gpu, [("gemm", 900)], [("gemm", 900)])
    first, other = result.candidates
    throttled = replace(other.timing, kernels=(replace(other.timing.kernels[0], time=1.2e-3),))
    assert shifts(first, replace(other, timing=throttled)) == []
    assert "Kernels" not in words(result)


def test_a_candidate_without_a_trace_has_no_table(gpu):
    candidates = {"gpu": launching(gpu, ("gemm", 900)), "cpu": lambda: gpu.work(1e-3)}
    assert "Kernels" not in words(truelap.compare(candidates, budget=0.5))


def test_many_kernels_and_candidates_are_summed_up(gpu):
    others = [[(f"k{i}", 100 + i) for i in range(9)]] * 5
    text = words(compared(gpu, [("whole", 900)], *others))
    assert text.count("Kernels that differ") == text.count("5 more 0 to 5 - 510 µs +510 µs") == 3
    assert "also differ in 2 more candidates" in text
