"""What each of two ranks does to test `bench` and `compare` of collectives."""

import time

import pytest
import torch
import torch.distributed as dist

import truelap
from tests.helpers import codes, words


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check(device, folder):
    rank, x, calls = dist.get_rank(), torch.zeros(8, device=device), []

    def reducing(name, delay):
        def call():
            calls.append(name)
            time.sleep(delay * rank)
            dist.all_reduce(x)
            return x + 1

        return call

    def agreed(result):
        mine, other = everyones((calls, str(result)))
        assert mine == other
        return result

    timing = agreed(truelap.bench(reducing("a", 0.01), budget=0.3 + rank, explain=True))
    assert [own.rank for own in timing.ranks] == [0, 1]
    assert timing.wall.median == max(own.wall.median for own in timing.ranks) > 0.01
    assert (timing.device is not None) == (device != "cpu")
    timing.save(f"{folder}/{rank}.json")
    assert truelap.load(f"{folder}/{rank}.json") == [timing]

    def local():
        calls.append("local")
        time.sleep(0.001 + 0.02 * rank)

    uneven = agreed(truelap.bench(local, group=dist.group.WORLD, budget=0.3))
    assert (uneven.rank, uneven.ranks[0].wall.median < 0.015) == (1, True)

    def started():
        time.sleep(0.02 * rank)
        return dist.all_reduce(x, async_op=True)

    assert truelap.bench(started, budget=0.3).ranks[0].wall.median > 0.015

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    assert agreed(truelap.bench(lambda: model(x).sum().backward(), budget=0.2)).ranks

    candidates = {"slow": reducing("slow", 0.04), "quick": reducing("quick", 0.001)}
    assert agreed(truelap.compare(candidates, budget=2))["quick"].verdict == "faster"
    candidates["quick"] = lambda: reducing("wrong", 0)() + rank
    assert "outputs-differ" in codes(agreed(truelap.compare(candidates, budget=0.2)))

    def training(momentum):
        weight = torch.nn.Parameter(torch.ones(8, device=device))
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=momentum)

        def step(batch):
            optimizer.zero_grad()
            (weight * batch).sum().backward()
            dist.all_reduce(weight.grad)
            optimizer.step()

        return step

    steps = {"first": training(0.9), "second": training(0.0)}  # they differ from the second step
    trained = agreed(truelap.compare(steps, x + 1, budget=0.1))
    assert trained.outputs == "partly checked"
    assert "a second training step" in words(trained)

    seen = set()

    def noting(batch):
        seen.add(batch[0].item())
        dist.all_reduce(x)
        return batch * 2

    truelap.compare({"a": noting, "b": noting}, x + 1, budget=0.1, check="given")
    assert seen == {1}

    mixed = {"local": lambda: time.sleep(0.002 * rank), "shared": reducing("shared", 0)}
    agreed(truelap.compare(mixed, budget=0.2, check=False, clock="pipelined"))

    alone = dist.new_group([0])
    if rank == 0:  # which would hang if it waited for the other
        assert not truelap.bench(torch.neg, x, budget=0.05).ranks
        assert len(truelap.bench(lambda: dist.all_reduce(x, group=alone), budget=0.05).ranks) <= 1
    else:
        with pytest.raises(TypeError, match="belongs to"):
            truelap.bench(int, group=alone)
    dist.barrier()
