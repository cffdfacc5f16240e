"""Summing cells into the rows of a profile: by module, part, lap, operator and line."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from truelap.features.profiling.compiled import is_matched
from truelap.features.profiling.result import Cost
from truelap.trace.cells import GRAPH, PYTHON, UNKNOWN, Amounts, Cell, Spent, amounts
from truelap.trace.kernel_table import shorten

_KERNELS_KEPT = 3  # in a row; all of them are in the profile's own table of kernels

Keys = Callable[[Cell], Iterable[str]]  # the rows that a cell counts in


@dataclass(frozen=True)
class Books:
    """All that is known of one typical step, by cell."""

    tallies: Mapping[Cell, Spent]
    on_device: bool
    flops: Mapping[Cell, float] | None
    least_times: Mapping[Cell, float] | None  # of those FLOPs at the GPU's ceiling
    saved: Mapping[Cell, float] | None
    is_from_file: bool = False  # then the GPU's idle time is known, and compiled code is not split

    def is_unsplit(self, cell: Cell) -> bool:
        is_fused = cell.origin.compiled and (self.is_from_file or not is_matched(cell))
        return is_fused or cell.operator == GRAPH

    def rows(self, keys: Keys) -> dict[str, Cost]:
        """The rows, the longest first."""
        sums = defaultdict[str, _Sums](_Sums)
        for cell, tally in self.tallies.items():
            time, is_unsplit = tally.device if self.on_device else tally.host, self.is_unsplit(cell)
            for key in keys(cell):
                sums[key].add(cell, tally, time, is_unsplit)
        for name in ("flops", "least_times", "saved"):
            for cell, amount in (getattr(self, name) or {}).items():
                for key in (key for key in keys(cell) if key in sums or name != "saved"):
                    sums[key].counts[name] += amount
        costs = {key: self._cost(own) for key, own in sums.items()}
        return dict(sorted(costs.items(), key=lambda row: (-row[1].time, -row[1].host)))

    def _cost(self, sums: "_Sums") -> Cost:
        time, least = sum(sums.times), sums.counts["least_times"]
        return Cost(
            time,
            forward=sums.times[0],
            backward=sums.times[1],
            host=sums.host,
            wait=sums.wait,
            idle=sums.idle if self.is_from_file and self.on_device else None,
            calls=round(sums.calls, 3),
            flops=None if self.flops is None else sums.counts["flops"],
            of_ceiling=least / time if least and time else None,
            saved_bytes=None if self.saved is None else round(sums.counts["saved"]),
            kernels=dict(Counter(sums.kernels).most_common(_KERNELS_KEPT)),
            unsplit=sums.unsplit,
        )

    def kernels(self) -> dict[str, Cost]:
        times, launches = defaultdict[str, list[float]](lambda: [0.0, 0.0]), amounts()
        for cell, tally in self.tallies.items():
            for name, seconds in tally.kernels.items():
                times[shorten(name)][cell.origin.backward] += seconds
                launches[shorten(name)] += tally.launches[name]
        longest = sorted(times.items(), key=lambda row: -sum(row[1]))
        return {n: Cost(f + b, f, b, calls=round(launches[n], 3)) for n, (f, b) in longest}


@dataclass
class _Sums:
    times: list[float] = field(default_factory=lambda: [0.0, 0.0])  # forward and backward
    host: float = 0.0
    wait: float = 0.0
    idle: float = 0.0
    calls: float = 0
    unsplit: float = 0.0
    counts: Amounts = field(default_factory=amounts)
    kernels: Amounts = field(default_factory=amounts)

    def add(self, cell: Cell, tally: Spent, time: float, is_unsplit: bool) -> None:
        self.times[cell.origin.backward] += time
        self.host += tally.host
        self.wait += tally.wait
        self.idle += tally.idle
        self.calls += tally.calls
        self.unsplit += time if is_unsplit else 0.0
        for name, seconds in tally.kernels.items():
            self.kernels[shorten(name)] += seconds


def ancestry(name: str, lone_model: bool) -> Iterator[str]:
    """A module's name, and those of the modules that hold it."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield from [""] if lone_model else []


def part_of(cell: Cell) -> list[str]:
    return (
        [] if cell.origin.module is not None or cell.origin.part == UNKNOWN else [cell.origin.part]
    )


def is_operator(cell: Cell) -> bool:
    return cell.operator not in (PYTHON, "")
