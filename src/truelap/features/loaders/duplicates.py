"""Whether each worker of an iterable dataset yields all of it."""

import hashlib
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from truelap.introspect.objects import is_instance, parts
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.system.children import alive

_SAMPLES_AT_ONCE, _FEWEST_SAMPLES = 8, 16
_SECONDS = 0.5


class _Seen(NamedTuple):
    by_worker: list[list[bytes]]
    ended: bool

    @property
    def total(self) -> int:
        return sum(map(len, self.by_worker))

    def shared(self) -> int:
        """Samples that two workers both gave, if most were; 0 if samples look alike anyway."""
        if len(self.by_worker) < 2:
            return 0
        first, second = (set(samples) for samples in self.by_worker[:2])
        both = len(first & second)
        return both if both > min(map(len, self.by_worker)) / 2 else 0


def find(loader: Any, is_finite: bool) -> Finding | None:
    """None if the workers share the samples out, or draw an endless stream at random."""
    one = _read(loader, 1, _SECONDS)
    two = _read(loader, 2, 4 * _SECONDS if one.ended else 0)
    if one.ended and two.total > 1.5 * one.total:
        return findings.duplicate_samples(with_one=one.total, with_two=two.total)
    if one.ended and two.ended:
        return None
    if shared := two.shared():
        return findings.duplicate_samples(shared=shared)
    if is_finite and _read(loader, 2, 0, same_seed=True).shared():
        return findings.duplicate_samples()
    return None


def _read(loader: Any, workers: int, seconds: float, same_seed: bool = False) -> _Seen:
    probe = sys.modules["torch"].utils.data.DataLoader(
        loader.dataset,
        batch_size=_SAMPLES_AT_ONCE,
        num_workers=workers,
        collate_fn=_digests,
        worker_init_fn=_SameSeed(loader.worker_init_fn) if same_seed else loader.worker_init_fn,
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
            return _Seen(list(seen.values()), False)
    return _Seen(list(seen.values()), True)


class _SameSeed:
    def __init__(self, users: Callable[[int], None] | None) -> None:
        self._users = users

    def __call__(self, worker: int) -> None:
        if self._users:
            self._users(worker)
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
