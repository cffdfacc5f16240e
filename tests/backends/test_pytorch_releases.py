"""What every PyTorch from 2.4 on must do, and what the older ones must say instead."""

import pytest
import torch

import truelap
from tests.watching.planted import Model, Optimizer, loader, train
from truelap.backends import pytorch
from truelap.backends.pytorch import dispatch, hookpoints, modes
from truelap.core.errors import Unavailable
from truelap.features.timing import demo_workloads
from truelap.introspect import patching


def test_the_demos_workloads_run():
    results = [fn() for _, fn in demo_workloads._torch_workloads()]
    assert [result.device.type for result in results] == [pytorch.usable_accelerator() or "cpu"] * 3


def test_bench_counts_operators_and_verify_compares():
    x = torch.ones(8, 8)
    assert truelap.bench(torch.mm, x, x, explain=True, budget=0.01).roofline.compute.amount == 1024
    assert truelap.verify(torch.mm, x, x, reference=torch.matmul).ok


def test_a_threads_modes_can_be_carried():
    with torch.no_grad(), torch.autocast("cpu"):
        entered = modes.of_this_thread()
    with entered():
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (False, True)


@pytest.mark.slow
def test_a_training_loop_is_watched():
    model = Model()
    with truelap.watch() as w:
        train(model, Optimizer(model), loader(5))
    assert (w.result.steps, w.result.updates) == (5, 5)


@pytest.mark.slow
def test_without_a_stance_compiled_code_is_not_counted_and_the_version_is_named(monkeypatch):
    counters = pytest.importorskip("torch._dynamo.utils").counters
    monkeypatch.delattr(torch.compiler, "set_stance", raising=False)
    monkeypatch.setitem(counters, "stats", {"unique_graphs": 0})
    with dispatch.uncompiled():
        counters["stats"]["unique_graphs"] = 1
    with pytest.raises(Unavailable, match=r"PyTorch 2\.6"):
        dispatch.uncompiled()


def test_every_collective_of_this_release_is_hooked():
    hooked = {path.rpartition(".")[2] for path in hookpoints.COLLECTIVES if patching.find(path)}
    verbs = "gather", "scatter", "reduce", "broadcast", "alltoall", "all_to_all", "barrier"
    methods = dir(torch.distributed.ProcessGroup)
    public = {name for name in methods if name[0] != "_" and any(verb in name for verb in verbs)}
    assert "allreduce" in public
    assert public - hooked == set()
