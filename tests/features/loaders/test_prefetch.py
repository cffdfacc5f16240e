"""On the GPU where there is one."""

import gc
import threading
import time
from collections import namedtuple
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import truelap
from tests.watching.planted import Model, loader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    value: torch.Tensor
    name: str


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        self.nodes = self.nodes.to(device)
        return self


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "truelap-prefetch"]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def test_nested_batches_keep_their_shape_and_the_source_its_own():
    x = torch.arange(4.0)
    batch = {
        "pair": Pair(x, [x + 1, None]),
        "record": Record(x + 2, "b"),
        "packed": pack_sequence([x]),
        "graph": Graph(x + 3),
        "sparse": x.to_sparse(),
        "others": ("text", 3, np.ones(2)),
    }
    (moved,) = truelap.prefetch([batch], DEVICE)
    tensors = (
        moved["pair"].left,
        moved["pair"].right[0],
        moved["record"].value,
        moved["graph"].nodes,
    )
    assert [(t.device.type, t[0].item()) for t in tensors] == [(DEVICE, i) for i in range(4)]
    assert (moved["packed"].data.device.type, moved["packed"].batch_sizes.is_cpu) == (DEVICE, True)
    assert moved["sparse"].to_dense().tolist() == x.tolist()
    assert moved["others"][:2] == ("text", 3)
    assert batch["graph"].nodes.is_cpu


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_epochs_are_the_sources_also_after_leaving_one_early(options):
    def epochs(wrap):
        torch.manual_seed(1)
        batches = wrap(DataLoader(torch.arange(10), 3, shuffle=True, **options))
        for _ in batches:
            torch.rand(1)
            break
        return len(batches), len(batches.dataset), [[b.tolist() for b in batches] for _ in range(3)]

    assert epochs(lambda source: truelap.prefetch(source, DEVICE)) == epochs(lambda source: source)
    assert eventually(lambda: not readers())


@pytest.mark.parametrize("pinned", [False, *[True] * (DEVICE == "cuda")])
def test_a_source_may_reuse_its_buffers(pinned):
    def source():
        tensor, array = torch.zeros(1 << 20, pin_memory=pinned), np.zeros(3)
        for i in range(12):
            array[:] = i
            yield tensor.fill_(i), array

    seen = [(t.max().item(), a.max()) for t, a in list(truelap.prefetch(source(), DEVICE, 3))]
    assert seen == [(i, i) for i in range(12)]


@pytest.mark.parametrize("good", [0, 1, 4])
def test_an_error_comes_in_its_turn(good):
    def source():
        yield from range(good)
        raise KeyError("planted")

    batches = iter(truelap.prefetch(source(), DEVICE))
    assert [next(batches) for _ in range(good)] == list(range(good))
    with pytest.raises(KeyError, match="planted"):
        next(batches)
    assert list(batches) == []


def test_it_reads_ahead_but_no_further_than_asked_and_stops_when_dropped():
    read = []
    batches = iter(truelap.prefetch((read.append(i) or i for i in count()), DEVICE, depth=3))
    assert next(batches) == 0
    assert eventually(lambda: len(read) == 4)
    time.sleep(0.05)
    assert len(read) == 4
    del batches
    gc.collect()
    assert eventually(lambda: not readers())


def test_a_watch_sees_its_wait_and_the_stages_behind_it():
    model = Model().to(DEVICE)
    with truelap.watch() as w:
        for x in truelap.prefetch(loader(20, lambda: time.sleep(0.02)), DEVICE):
            model(x).backward()
    assert (w.result.steps, w.result.verdict) == (20, "data-bound")
    assert sum(w.result.stages.values()) > 0.02


def test_bad_input():
    assert list(truelap.prefetch([], DEVICE)) == []
    with pytest.raises(TypeError, match="no len"):
        len(truelap.prefetch(iter([]), DEVICE))
    for arguments, cause in [
        ((3, "cpu"), "iterable"),
        (([], "cpu", 0), "depth"),
        (([], "cuda:99"), "no device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            truelap.prefetch(*arguments)
