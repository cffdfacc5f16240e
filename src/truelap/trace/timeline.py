"""What host and GPU did, moment by moment, in one call or a run's first steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

HOST, WAITS, STEPS, LAPS = "host", "host waits", "steps", "laps"
CALL, WAITING = "the call", "waiting for the GPU"
MOST_SPANS = 4000  # on the GPU, and in each of the host's rows


class Span(NamedTuple):
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Track:
    """One of the host's rows, or a GPU's stream. It is kept in columns, which are compact."""

    name: str
    starts: tuple[float, ...] = field(repr=False)
    lengths: tuple[float, ...] = field(repr=False)
    labels: tuple[int, ...] = field(repr=False)
    """Each span's place in `names`."""
    names: tuple[str, ...] = field(repr=False)

    def __post_init__(self) -> None:
        if not len(self.starts) == len(self.lengths) == len(self.labels) > 0:
            raise ValueError("a track needs a length and a label for each of its starts")
        if not 0 <= min(self.labels) <= max(self.labels) < len(self.names):
            raise ValueError("a track has a label that is not among its names")

    @property
    def on_gpu(self) -> bool:
        return self.name not in (HOST, WAITS, STEPS, LAPS)

    def __iter__(self) -> Iterator[Span]:
        for label, start, length in zip(self.labels, self.starts, self.lengths, strict=True):
            yield Span(self.names[label], start, start + length)


@dataclass(frozen=True)
class Timeline:
    """Times are seconds since its beginning."""

    tracks: tuple[Track, ...]
    method: str
    began: float | None = None
    """For a run, in seconds since 1970 by its own node's clock, so that ranks can be aligned."""
