"""The parts of `overlapped-copies` that need no GPU."""

from contextlib import ExitStack

import pytest
import torch

import truelap
from truelap.features.optimization import remedies
from truelap.features.optimization.remedies import copy_stream
from truelap.features.optimization.treatment import treat_process


@pytest.mark.parametrize("watched_first", [False, True])
def test_tensors_convert_as_usual_beside_a_watch(watched_first):
    original = torch.Tensor.to
    parts = [truelap.watch, lambda: treat_process(remedies.named(["overlapped-copies"]), None)]
    with ExitStack() as undo:
        for part in parts[:: 1 if watched_first else -1]:
            undo.enter_context(part())
        assert (torch.ones(2).to(torch.float64).dtype, torch.Tensor.to) == (torch.float64, original)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t,
        lambda t: t[1:],
        lambda t: t[:, ::2],
        lambda t: t[:1].expand(3, -1, -1, -1),
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.to(torch.complex64).mul(1j).conj(),
    ],
)
def test_a_copy_on_several_threads_is_whole(change, monkeypatch):
    monkeypatch.setattr(copy_stream, "_SMALLEST_PART", 7)
    monkeypatch.setattr(copy_stream, "cores_for_this_process", lambda: 14)
    monkeypatch.setattr(copy_stream, "_copying_threads", copy_stream._copying_threads.__wrapped__)
    source = change(torch.randn(5, 3, 11, 13))
    copy_stream.fill(target := torch.empty_like(source), source)
    assert torch.equal(target, source)
