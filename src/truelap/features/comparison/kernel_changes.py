"""The kernels in which each candidate of a comparison differs from the first."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from truelap.core.units import duration, duration_or_dash, number, plural
from truelap.features.comparison.result import Candidate, Comparison
from truelap.features.kernels import view as kernel_view
from truelap.render.blocks import Block, Facts, Row, Table
from truelap.render.text import shortened
from truelap.results.verdicts import Speed
from truelap.trace.kernel_table import Kernel

_MOST_ROWS = 5  # for a candidate; the rest are summed in one
_MOST_TABLES = 3  # so that the report of many candidates stays short
_LONGEST_NAME = 76  # characters, a whole line: the libraries' names differ far from their start
_OTHER_COUNT = 0.5  # launches a call; a mean varies by less if a kernel runs only now and then
# Each candidate's kernels are timed in a short run of its own, and not in the paired rounds.
_NOISE = 0.1  # share of a kernel's time by which the GPU's clock can differ between such runs
_JITTER = 1e-6  # seconds of noise in one launch's traced time
_NEGLIGIBLE = 0.01  # share of the call's GPU time; a smaller change of time explains nothing


class Usage(NamedTuple):
    """A call's launches of the kernels that share a name, and their seconds."""

    launches: float = 0.0
    time: float = 0.0


class KernelShift(NamedTuple):
    name: str
    before: Usage
    after: Usage

    @property
    def added(self) -> float:
        return self.after.time - self.before.time

    @property
    def in_count(self) -> bool:
        counts = self.before.launches, self.after.launches
        return not all(counts) or max(counts) - min(counts) >= _OTHER_COUNT


def shifts(first: Candidate, other: Candidate) -> list[KernelShift]:
    """The kernels that differ beyond noise, the largest change of time first."""
    before, after = _by_name(first.timing.kernels), _by_name(other.timing.kernels)
    if not (before and after):  # with nothing traced on one side, all would seem to differ
        return []
    every = [KernelShift(n, before.get(n, Usage()), after.get(n, Usage())) for n in before | after]
    paired = other.clocks.get("device")
    if paired and paired.verdict == Speed.EQUIVALENT and not any(s.in_count for s in every):
        return []  # the rounds are the better evidence
    least = _NEGLIGIBLE * max(_total(side.values()).time for side in (before, after))

    def beyond_noise(shift: KernelShift) -> bool:
        noise = _NOISE * shift.before.time + _JITTER * shift.before.launches
        return shift.in_count or abs(shift.added) > max(noise, least)

    return sorted(filter(beyond_noise, every), key=lambda shift: -abs(shift.added))


def blocks(comparison: Comparison) -> Iterator[Block]:
    first, *others = comparison.candidates
    differing = [(each, found) for each in others if (found := shifts(first, each))]
    for other, found in differing[:_MOST_TABLES]:
        title = f"Kernels that differ, from {first.name} to {other.name}"
        yield Table(title, _rows(found), ["count", "before", "after", "change"])
        if (before := _main_kernel(first)) and (after := _main_kernel(other)):
            yield from kernel_view.differences(before, after)
    if unshown := len(differing[_MOST_TABLES:]):
        yield Facts([("kernels", f"also differ in {plural(unshown, 'more candidate')}")])


def _main_kernel(candidate: Candidate) -> Kernel | None:
    kernels = candidate.timing.kernels
    return kernels[0] if kernels[0].time > sum(kernel.time for kernel in kernels) / 2 else None


def _rows(found: Sequence[KernelShift]) -> list[Row]:
    if len(found) > _MOST_ROWS + 1:  # a row that sums a single kernel would save no space
        rest = found[_MOST_ROWS:]
        sums = _total(shift.before for shift in rest), _total(shift.after for shift in rest)
        found = [*found[:_MOST_ROWS], KernelShift(f"{len(rest):,} more", *sums)]
    rows = []
    for shift in found:
        sides = shift.before, shift.after
        count = " to ".join(dict.fromkeys(number(side.launches) for side in sides))
        times = (duration_or_dash(side.time if side.launches else None) for side in sides)
        change = f"{'-' if shift.added < 0 else '+'}{duration(abs(shift.added))}"
        rows.append(Row(shortened(shift.name, _LONGEST_NAME), [count, *times, change]))
    return rows


def _by_name(kernels: Iterable[Kernel]) -> dict[str, Usage]:
    """Summed over streams and template arguments, which a row does not show."""
    sums: dict[str, Usage] = {}
    for kernel in kernels:
        known = sums.get(kernel.name, Usage())
        sums[kernel.name] = Usage(known.launches + kernel.count, known.time + kernel.time)
    return sums


def _total(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*usages, strict=True)))
