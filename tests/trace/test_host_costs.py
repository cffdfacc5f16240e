"""On calls recorded on an H200 (PyTorch 2.11): each with a new shape, and with the same again."""

import gzip
import json

import pytest

from tests.helpers import DATA
from truelap.trace.host_costs import allocating_time, planning_time
from truelap.trace.model import Activity, HostCall

RECORDED = json.loads(gzip.decompress((DATA / "cudnn-planning.json.gz").read_bytes()))


def planning(name):
    call = RECORDED[name]
    work = [
        Activity("kernel", kernel, "cuda:0", 7, 0, 0, launch) for launch, kernel in call["kernels"]
    ]
    return planning_time(work, [HostCall(*fields) for fields in call["calls"]])


@pytest.mark.parametrize("work", ["convolutions", "convolutions with benchmark", "attention"])
def test_planning_is_what_a_new_shape_takes_longer(work):
    longer = RECORDED[f"{work}, new"]["seconds"] - RECORDED[f"{work}, seen"]["seconds"]
    assert 0.8 * longer < planning(f"{work}, new") < longer
    assert planning(f"{work}, seen") == 0


def test_only_the_drivers_memory_calls_are_allocating():
    calls = [HostCall(name, 1, 3) for name in ("cudaMalloc", "cudaFree", "cudaMallocHost", "wait")]
    assert allocating_time(calls) == 4
