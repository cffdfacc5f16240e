"""Evidence that the timed calls handed back a stored result, and did not do the work."""

from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from truelap.backends import arrays
from truelap.features.timing.result import Roofline, Timing
from truelap.introspect.objects import PLAIN, arrays_in, named_parts
from truelap.measure.workload import Workload
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.system.cpu import cores

_LOOK_UP = 2e-5  # seconds; finding a result in a cache takes less
_FIRST_CALL = 30  # times a later call; a first call that only warms up can also take this long
_BARE_LOOK_UP = 1e-6  # seconds; a call this short does nothing but ask its cache
_MOST_FLOPS, _MOST_BYTES = 4e12, 1e12  # a second, for one CPU core with matrix units, from its L1
_FAR_ABOVE = 10  # times a GPU's ceiling; less may be a miscount, or sparsity


class CacheWatch:
    """Notes, before the first call, what tells a stored result from one that is written anew."""

    def __init__(self, workload: Workload) -> None:
        self._reached = [part for _, part in named_parts("", (workload.fn, workload.args))]
        self._arrays = arrays_in([workload.fn, *workload.args])
        self._caches = [part for part in self._reached if _is_cache(part)]
        self._hits = self._count_hits()

    def _count_hits(self) -> int:
        return sum(cache.cache_info().hits for cache in self._caches)

    def evidence(self, workload: Workload, timing: Timing) -> Finding | None:
        time, fn = timing.wall.median, workload.fn
        if timing.device or (time > _LOOK_UP and not _is_cache(fn)):
            return None
        was_slow = timing.first_call > _FIRST_CALL * time
        # A cache that setup clears forgets its hits, too.
        was_hit = self._count_hits() > self._hits
        if was_hit and _is_cache(fn.func if isinstance(fn, partial) else fn):
            return findings.cached_result(sign="cache")
        if not (was_slow or (was_hit and time < _BARE_LOOK_UP)):
            return None
        result, again = (fn(*workload.prepare()) for _ in range(2))
        workload.finish((result, again), 0.0)
        if result is not again or result is None or any(result is p for p in self._reached):
            return None
        if was_hit:
            return findings.cached_result(sign="cache")
        holds_data = type(result) not in PLAIN and arrays_in(result)
        given = {arrays.address(array) for array in self._arrays}
        if holds_data and not given & set(map(arrays.address, arrays_in(result))):
            return findings.cached_result(sign="first call", slow_call=timing.first_call, time=time)
        return None


def _is_cache(value: Any) -> bool:
    function = value.__func__ if isinstance(value, MethodType) else value
    return type(function).__name__ == "_lru_cache_wrapper"


def out_of_reach(roofline: Roofline, on_cpu: bool) -> Iterator[Finding]:
    """A finding for each rate that is far beyond this machine."""
    limits = (roofline.compute, "FLOP/s", _MOST_FLOPS), (roofline.memory, "B/s", _MOST_BYTES)
    for rate, unit, for_a_core in limits:
        if rate and (
            rate.per_second > for_a_core * cores() if on_cpu else (rate.share or 0) > _FAR_ABOVE
        ):
            yield findings.cached_result(sign="rate", rate=rate.per_second, unit=unit)
