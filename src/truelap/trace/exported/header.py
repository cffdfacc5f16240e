"""What a torch.profiler file says beside its events: the GPUs, the rank and the clock's zero."""

from dataclasses import dataclass
from typing import Any

from truelap.trace.exported.stream import Object
from truelap.trace.occupancy import WARP
from truelap.trace.stragglers import LARGEST_JOB

_LARGEST = 1 << 62  # of any whole number that is read here
# The most blocks that an NVIDIA multiprocessor holds, which the file leaves out.
_BLOCKS = {"7.5": 16, "8.6": 16, "8.7": 16, "8.9": 24, "11.0": 24, "12.0": 24, "12.1": 24}
_USUAL_BLOCKS = 32  # for every other compute capability
_FIRST_TO_RESERVE, _RESERVED = 8, 1024  # a compute capability, and bytes of shared memory a block
_OF_A_MULTIPROCESSOR = {
    "threads": "maxThreadsPerMultiprocessor",
    "registers": "regsPerMultiprocessor",
    "shared_bytes": "sharedMemPerMultiprocessor",
}


@dataclass(frozen=True)
class Header:
    gpus: dict[str, dict[str, Any]]  # as in a result's environment
    rank: tuple[int, int] | None  # its number, and how many the job has
    epoch: float | None  # seconds since 1970 at the events' zero


class HeaderCollector:
    """Knows each object by its keys, since a file that is cut short never ends its outermost."""

    def __init__(self) -> None:
        self._gpus: dict[str, dict[str, Any]] = {}
        self._rank: tuple[int, int] | None = None
        self._last: Object = {}

    def add(self, found: Object) -> None:
        self._last = found
        if "numSms" in found:
            self._gpus[f"cuda:{_count(found, 'id')}"] = _card(found)
        elif "world_size" in found and "backend" in found and "rank" in found:
            rank, size = _count(found, "rank"), _count(found, "world_size")
            self._rank = (rank, size) if rank < size <= LARGEST_JOB else None

    def header(self) -> Header:
        """A file without a base time counts from 1970."""
        is_whole = "traceEvents" in self._last
        epoch = _count(self._last, "baseTimeNanoseconds") * 1e-9 if is_whole else None
        return Header(self._gpus, self._rank, epoch)

    def why_no_events(self, is_whole: bool, events: int) -> str:
        if not is_whole:
            if events or self._gpus:
                return "it is cut short or damaged before its first operator or kernel"
            return "it is empty, cut short at its start, or not JSON in UTF-8"
        if "schema_version" in self._last:
            return "it holds truelap's own results, which `truelap report` shows"
        if "traceEvents" in self._last and ("schemaVersion" in self._last or not events):
            return (
                "the trace has no operators, kernels or steps. Check that the profiler's schedule "
                "reached its active steps; to export after the loop, give the schedule repeat=1"
            )
        return f"it is {'a trace' if events else 'JSON'}, but not torch.profiler's"


def _count(found: Object, key: str) -> int:
    value = found.get(key)
    return int(value) if isinstance(value, int | float) and 0 <= value < _LARGEST else 0


def _card(found: Object) -> dict[str, Any]:
    card = {"name": str(found.get("name") or "GPU"), "multiprocessors": _count(found, "numSms")}
    if _count(found, "warpSize") != WARP:  # AMD's, whose versions are no compute capabilities
        return card
    major = _count(found, "computeMajor")
    card["capability"] = capability = f"{major}.{_count(found, 'computeMinor')}"
    each = {name: _count(found, key) for name, key in _OF_A_MULTIPROCESSOR.items()}
    if card["multiprocessors"] and all(each.values()):
        card["each_multiprocessor"] = each | {
            "blocks": _BLOCKS.get(capability, _USUAL_BLOCKS),
            "reserved_shared_bytes": _RESERVED if major >= _FIRST_TO_RESERVE else 0,
        }
    return card
