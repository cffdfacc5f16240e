"""Which launches are replayed for their counters, and what `bench` makes of them."""

from dataclasses import replace
from functools import partial

import pytest

import truelap
from tests.features.kernels.test_counter_rules import PLANTED
from tests.helpers import words
from tests.virtual import counters
from truelap.backends import pytorch
from truelap.core.errors import Unavailable


def launcher(gpu, figures, name="own"):
    gpu.hardware_counters[name] = figures
    return partial(gpu.launch, figures.seconds, name, blocks=figures.blocks)


@pytest.mark.parametrize(
    ("limit", "verdict", "said"),
    [
        ("uncoalesced", "device-bound", "moves 18.0 sectors of 32 B, and uses 22% of them"),
        ("bank-conflicts", "device-bound", "they take 96% of shared memory's cycles"),
        ("divergence", "device-bound", "1.1 of a warp's 32 threads"),
        ("atomics", "device-bound", "100% of it is limited by atomics"),
        ("accidental-float64", "device-bound", "0.5f"),
        ("local-memory", "device-bound", "100% of the traffic in L1"),
        ("dram-bandwidth", "memory-bound", "DRAM bandwidth: 88% of its peak remedy This kernel is"),
        ("tensor-cores", "compute-bound", "of peak tensor cores 91%, L1 70%, DRAM 15%"),
    ],
)
def test_the_report(gpu, limit, verdict, said, tmp_path):
    gpu.ceilings = lambda device: replace(type(gpu).ceilings(gpu, device), memory=4.5e12)
    timing = truelap.bench(launcher(gpu, PLANTED[limit]), explain=True)
    assert (timing.kernels[0].limit, timing.verdict, timing.findings) == (limit, verdict, ())
    assert said in words(timing)
    assert ("not known" not in words(timing), gpu.attached) == (True, False)
    timing.save(tmp_path / "saved.json")
    assert truelap.load(tmp_path / "saved.json")[0].kernels == timing.kernels


def test_measured_flops_and_bytes_give_a_roofline(gpu):
    figures = counters(1e-3, {"fp32-pipe": 0.9}, dram_bytes=1e8, flops={"float32": 9e9})
    launch = launcher(gpu, figures)
    roofline = truelap.bench(lambda: (launch(), launch()), explain=True).roofline
    assert (roofline.compute.amount, roofline.memory.amount) == (18e9, 2e8)
    assert roofline.compute.share == pytest.approx(0.9)
    given = truelap.bench(launch, explain=True, nbytes=5e7)
    assert (given.roofline.compute.amount, given.roofline.memory.amount) == (9e9, 5e7)
    assert "bytes as given; FLOPs of each kernel's busiest pipe by hardware" in words(given)


def test_dram_is_not_blamed_for_data_that_the_timed_launch_may_find_in_l2(gpu):
    launch = launcher(gpu, counters(9e-6, {"dram-bandwidth": 0.85}, dram_bytes=2e7))
    (kernel,) = truelap.bench(launch, explain=True).kernels
    assert (kernel.limit, kernel.is_done) == ("memory-bandwidth", False)


def test_a_kernel_that_rereads_its_data_is_not_done(gpu):
    launch = launcher(gpu, counters(1e-3, {"dram-bandwidth": 0.88}, dram_bytes=9e8))
    timing = truelap.bench(launch, explain=True, nbytes=9e8 / 4)
    assert (timing.kernels[0].is_done, timing.kernels[0].gain) == (False, pytest.approx(4 / 0.88))
    assert "moves 4.0x the bytes that it needs" in words(timing)
    assert truelap.bench(launch, explain=True, nbytes=9e8).kernels[0].is_done


@pytest.mark.parametrize("flops", [None, {"float32": 2e10}])
def test_flops_that_are_incomplete_or_impossible_give_no_rate(gpu, flops):
    timing = truelap.bench(launcher(gpu, counters(1e-3, {}, flops=flops)), explain=True)
    assert (timing.roofline.compute, timing.findings) == (None, ())


def test_a_refusal_is_shown_beside_a_limit_that_counters_could_correct(gpu):
    gpu.refusal = {"before": Unavailable("the driver refuses them", "")}
    reports = [truelap.bench(lambda: gpu.launch(1e-3), explain=True, nbytes=n) for n in (6e8, 9e8)]
    assert ["refuses" in words(report) for report in reports] == [True, False]


def test_a_kernel_without_flops_or_dram_traffic(gpu):
    timing = truelap.bench(launcher(gpu, PLANTED["bank-conflicts"]), explain=True)
    assert "roofline not measured: hardware counters show no FLOPs or bytes" in words(timing)


def test_counters_for_a_part_of_the_work_give_no_roofline(gpu):
    launch = launcher(gpu, counters(1e-3, {"fp32-pipe": 0.9}, flops={"float32": 9e9}))
    timing = truelap.bench(lambda: (launch(), gpu.launch(1e-3, "in a graph")), explain=True)
    assert (timing.roofline.compute, "read for 50% of the time" in words(timing)) == (None, True)


def test_a_librarys_float32_matmul_needs_no_flops_to_be_told_of_tensor_cores(gpu):
    figures = counters(1e-3, {"fp32-pipe": 0.85}, flops={"float32": 8.5e9})
    launch = launcher(gpu, figures, "ampere_sgemm_128x64_nn")
    kernel, _ = truelap.bench(lambda: (launch(), gpu.launch(9e-4)), explain=True).kernels
    assert (kernel.limit, kernel.is_done) == ("tensor-cores-unused", False)


def test_of_thousands_of_launches_a_few_are_replayed(gpu):
    launches = [launcher(gpu, counters(1e-5 + n * 1e-7, {}), f"k{n}") for n in range(20)]
    timing = truelap.bench(lambda: [each() for each in 100 * launches], explain=True, budget=0.1)
    assert sorted(gpu.replayed) == sorted(f"k{n}" for n in range(8, 20))
    assert [kernel.limit for kernel in timing.kernels] == 12 * ["latency"] + 8 * [None]


def test_launches_of_other_lengths_do_not_share_counters(gpu):
    launch = launcher(gpu, PLANTED["bank-conflicts"])
    longer = partial(gpu.launch, 2e-3, "own", blocks=launch.keywords["blocks"])
    timing = truelap.bench(lambda: (longer(), launch()), explain=True)
    assert (timing.kernels[0].limit, gpu.replayed) == (None, ["own", "own"])


@pytest.mark.parametrize("other", [{"seconds": 190e-6}, {"blocks": 7}])
def test_a_replay_that_differs_from_the_timed_launch_is_not_used(gpu, other):
    launch = launcher(gpu, PLANTED["divergence"])
    gpu.hardware_counters["own"] = replace(PLANTED["divergence"], **other)
    timing = truelap.bench(launch, explain=True)
    assert (timing.kernels[0].limit, "replays differ" in words(timing)) == (None, True)


@pytest.mark.parametrize(
    ("beside", "reason"),
    [
        ({"name": "ncclDevKernel_AllReduce"}, "another rank"),
        ({"stream": 1}, "another stream"),
        ({"stream": 1, "kind": "transfer", "blocks": 0}, "another stream"),
    ],
)
def test_kernels_that_may_wait_for_other_work_are_never_replayed(gpu, beside, reason):
    launch = launcher(gpu, PLANTED["divergence"])
    timing = truelap.bench(lambda: (launch(), gpu.launch(1e-5, **beside)), explain=True)
    assert (gpu.replayed, reason in words(timing)) == ([], True)


def test_nor_are_those_of_a_rank(gpu, monkeypatch):
    monkeypatch.setattr(pytorch, "rank_and_size", lambda: (0, 2))
    truelap.bench(launcher(gpu, PLANTED["divergence"]), explain=True)
    assert gpu.replayed == []


def test_a_long_kernel_is_replayed_only_within_the_budget(gpu):
    launch = launcher(gpu, counters(1.0, {}))
    assert "a budget over 2.60 s" in words(truelap.bench(launch, explain=True))
    assert truelap.bench(launch, explain=True, budget=2.7).kernels[0].limit == "latency"


@pytest.mark.parametrize("when", ["before", "after"])
def test_refused_counters_give_the_answer_without_them_and_the_reason(gpu, when):
    gpu.refusal = {when: Unavailable("the driver refuses them", "Run as root.")}
    few, other = launcher(gpu, PLANTED["few-blocks"]), launcher(gpu, PLANTED["divergence"], "k")
    timing = truelap.bench(lambda: (few(), other()), explain=True)
    assert [kernel.limit for kernel in timing.kernels] == [None, "few-blocks"]
    assert words(timing).count("the driver refuses them. Run as root.") == 1


def test_counters_are_read_only_on_request(gpu, monkeypatch):
    launch = launcher(gpu, PLANTED["divergence"])
    assert "they need explain=True" in words(truelap.bench(launch, nbytes=1000))
    monkeypatch.setenv("TRUELAP_NO_COUNTERS", "1")
    assert "TRUELAP_NO_COUNTERS is set" in words(truelap.bench(launch, explain=True))
    assert gpu.replayed == []


def test_compare_shows_the_units_that_differ(gpu):
    both = {name: launcher(gpu, PLANTED[name], name) for name in ("uncoalesced", "dram-bandwidth")}
    report = words(truelap.compare(both, check=False, explain=True))
    assert "L1, of its peak 14% 29%" in report
    assert ("limit uncoalesced dram-bandwidth" in report, "L2, of" in report) == (True, False)
