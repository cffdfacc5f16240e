"""Limits that follow from a launch, on a virtual GPU with 100 multiprocessors."""

from functools import partial

import pytest

import truelap
from tests.helpers import words
from tests.virtual import EACH_MULTIPROCESSOR
from truelap.trace.model import Activity
from truelap.trace.occupancy import Multiprocessors, residency

SPILLING = {"registers": 255, "local_reserved_bytes": 40 * 100 * 2048}


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks", "cap"),
    [  # The blocks are as cuda_occupancy.h computes them for an H100.
        (256, 32, 0, 8, "threads"),
        (8, 16, 0, 32, "blocks"),
        (128, 39, 24, 12, "registers"),
        (96, 120, 0, 5, "registers"),
        (32, 16, 76_700, 3, "shared memory"),
        (32, 16, 76_900, 2, "shared memory"),
    ],
)
def test_occupancy_and_what_caps_it(threads, registers, shared_bytes, blocks, cap):
    launch = Activity("kernel", "k", "cuda:0", 0, 0, 1, 0, 1, threads, registers, shared_bytes)
    found = residency(launch, Multiprocessors(100, **EACH_MULTIPROCESSOR))
    assert (found.blocks, found.cap) == (blocks, cap)


@pytest.mark.parametrize(
    ("shape", "limit", "evidence"),
    [
        ({"blocks": 10}, "few-blocks", "10 blocks can keep 10% of 100 multiprocessors busy"),
        ({"blocks": 104, "shared_bytes": 120_000}, "partial-wave", "can keep 52% of 100"),
        ({"threads": 8}, "partial-warps", "8 threads uses 25% of its warps"),
        ({"threads": 32, "shared_bytes": 100_000}, "low-occupancy", "capped by shared memory"),
        (SPILLING, "local-memory", "40 B there (spills)"),
        ({"name": "nchwToNhwcKernel"}, "layout-conversion", "channels_last"),
        ({"blocks": 104}, None, "Hardware counters can show more limits"),
        ({"shared_bytes": 200_000}, None, "occupancy at most 12.5%"),
        (SPILLING | {"name": "cutlass_kernel"}, None, "40 B local"),
    ],
)
def test_faults_of_a_launch(gpu, shape, limit, evidence, tmp_path):
    timing = truelap.bench(lambda: gpu.launch(1e-3, **{"blocks": 4000} | shape), explain=True)
    assert (timing.kernels[0].limit, bool(timing.kernels[0].remedy)) == (limit, bool(limit))
    assert evidence in words(timing)
    timing.save(tmp_path / "saved.json")
    assert truelap.load(tmp_path / "saved.json")[0].kernels == timing.kernels


def test_small_grids_that_run_side_by_side_are_not_blamed(gpu):
    def call():
        for stream in range(4):
            gpu.launch(1e-3, stream=stream, blocks=25)

    assert {kernel.limit for kernel in truelap.bench(call, explain=True).kernels} == {None}


def test_a_kernel_at_its_ceiling_is_done_whatever_its_launch(gpu):
    timing = truelap.bench(lambda: gpu.launch(1e-3, **SPILLING), nbytes=9e8, explain=True)
    assert (timing.kernels[0].is_done, timing.verdict) == (True, "memory-bound")
    assert "This kernel is done" in words(timing)


def test_compare_shows_how_two_launches_differ(gpu):
    old, new = partial(gpu.launch, 1e-4), partial(gpu.launch, 3e-4, threads=32, **SPILLING)
    report = words(truelap.compare({"old": old, "new": new}, check=False))
    assert "threads in a block 256 32" in report
    assert "local memory for a thread 0 B 40 B" in report
