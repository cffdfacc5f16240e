"""Detecting an iterable dataset of which every worker yields all samples, not just its share."""

import hashlib
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from truelap.introspect.objects import is_instance, parts
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.system.children import alive

_BATCH_SIZE = 8  # samples; small, so that both workers deliver soon
_FEWEST_SAMPLES = 16  # to read for each worker, so that there are enough to compare
_READ_TIME = 0.5  # seconds for one worker to finish an epoch; longer epochs are only sampled


class _SamplesRead(NamedTuple):
    by_worker: list[list[bytes]]  # a hash of each sample
    ended: bool  # whether the epoch was read to its end

    @property
    def total(self) -> int:
        return sum(map(len, self.by_worker))

    def shared(self) -> int:
        """Distinct samples that both workers gave; 0 if few, or if all samples look alike."""
        if len(self.by_worker) < 2:
            return 0
        first, second = (set(samples) for samples in self.by_worker[:2])
        both = len(first & second)
        return both if both > min(map(len, self.by_worker)) / 2 else 0


def find(loader: Any, is_finite: bool) -> Finding | None:
    """The finding, or None if the workers split the samples or draw an endless random stream."""
    one = _read(loader, 1, _READ_TIME)
    two = _read(loader, 2, 4 * _READ_TIME if one.ended else 0)
    if one.ended and two.total > 1.5 * one.total:
        return findings.duplicate_samples(with_one=one.total, with_two=two.total)
    if one.ended and two.ended:
        return None
    if shared := two.shared():
        return findings.duplicate_samples(shared=shared)
    # Random transforms make repeated samples differ, unless both workers have the same seed.
    if is_finite and _read(loader, 2, 0, same_seed=True).shared():
        return findings.duplicate_samples()
    return None


def _read(loader: Any, workers: int, seconds: float, same_seed: bool = False) -> _SamplesRead:
    init = loader.worker_init_fn
    probe = sys.modules["torch"].utils.data.DataLoader(
        loader.dataset,
        batch_size=_BATCH_SIZE,
        num_workers=workers,
        collate_fn=_digests,
        worker_init_fn=partial(_init_with_same_seed, init) if same_seed else init,
        multiprocessing_context=loader.multiprocessing_context,
    )
    seen: defaultdict[int, list[bytes]] = defaultdict(list)
    deadline = None
    for worker, digests in probe:
        alive()
        seen[worker] += digests
        deadline = deadline or time.monotonic() + seconds
        enough = sum(map(len, seen.values())) >= workers * _FEWEST_SAMPLES
        if enough and time.monotonic() >= deadline:
            return _SamplesRead(list(seen.values()), False)
    return _SamplesRead(list(seen.values()), True)


def _init_with_same_seed(users_init: Callable[[int], None] | None, worker: int) -> None:
    if users_init:
        users_init(worker)
    random.seed(0)
    sys.modules["torch"].default_generator.manual_seed(0)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(0)


def _digests(samples: list[Any]) -> tuple[int, list[bytes]]:
    worker = sys.modules["torch"].utils.data.get_worker_info().id
    return worker, [hashlib.sha1(_content(sample)).digest() for sample in samples]


def _content(value: Any) -> bytes:
    torch = sys.modules["torch"]
    with suppress(RuntimeError, TypeError):
        if isinstance(value, torch.Tensor):
            value = value.detach().contiguous().flatten().view(torch.uint8).numpy()
        if hasattr(value, "tobytes"):
            return bytes(value.tobytes())
    inner = [_content(part) for _, part in parts(value, is_instance)]
    return b",".join(inner) if inner else repr(value).encode()
