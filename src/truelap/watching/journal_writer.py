"""Booking finished steps, laps and loader stages in the journal, in bounded space."""

import threading
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from truelap.watching import outliers
from truelap.watching.journal import (
    LAP,
    OTHER,
    SINGLE_ROWS,
    SLOW,
    TRACED,
    UPDATES,
    Fact,
    Series,
    Stages,
    Write,
)
from truelap.watching.steps import Stretch

_MOST_LAPS, _MOST_DATASETS = 256, 128
_FURTHER_LAPS = "(further names)"
_RECENT = 0.01  # the weight of a step in the running means
_REWRITE_AFTER = 1.25
_AT_ONCE, _SHORT = 32, 2e-3
_WORTH_NAMING, _LEAST_OTHER = 0.1, 5e-4


class Ledger:
    def __init__(self, write: Write) -> None:
        self.write = write
        self._workers = 0
        self._series: dict[tuple[str, str], Series] = {}
        self._recent: dict[str, tuple[float, float]] = {}
        self._facts: dict[str, object] = {}
        self._stages: dict[tuple[int, bool], Stages] = {}
        self._stages_written: Counter[tuple[int, bool]] = Counter()
        self._waiting: deque[Stretch] = deque()
        self._laps, self._timed, self._at_once = 0, 0, 1
        self._other = self._total = 0.0
        self._lock = threading.RLock()  # laps and stages come from any thread

    def fact(self, name: str, value: object) -> None:
        if self._facts.get(name) != value:
            self._facts[name] = value
            self.write(Fact(name, value))

    def book(self, stretch: Stretch) -> None:
        """Very short steps wait for each other, as booking many at once is quicker."""
        self._waiting.append(stretch)
        if len(self._waiting) >= self._at_once:
            self.catch_up()

    def catch_up(self) -> None:
        with self._lock:
            while self._waiting:
                self._book(self._waiting.popleft())
            short = self._timed > _AT_ONCE and self._total < _SHORT * self._timed
            self._at_once = _AT_ONCE if short else 1

    def other_is_large(self) -> bool:
        return self._other >= max(_WORTH_NAMING * self._total, _LEAST_OTHER * self._timed)

    def _book(self, stretch: Stretch) -> None:
        kind, label, sums = stretch.kind, stretch.label, stretch.sums
        if kind != LAP:
            if stretch.number and label != TRACED:
                self._timed += 1
                self._other += sums[OTHER]
                self._total += outliers.host_time(sums)
            self._note_loaders(kind, stretch.loaders)
            if stretch.number.bit_count() == 1 and stretch.loaders:  # ever more rarely
                self._note_zipped(kind, len(stretch.loaders))
            label = label or (SLOW if self._is_slow(stretch) else "")
        elif (kind, label) not in self._series:
            self._laps += 1
            label = label if self._laps <= _MOST_LAPS else _FURTHER_LAPS
        if (series := self._series.get((kind, label))) is None:
            series = self._series[kind, label] = Series(kind, label, self.write)
        series.add(series.count if kind == LAP else stretch.number, sums, stretch.places)

    def _note_loaders(self, kind: str, loaders: Mapping[int, int]) -> None:
        known: Any = self._facts.get(f"{kind} loaders", {})
        if not loaders.items() <= known.items() and len(known) < _MOST_DATASETS:
            self._workers = max(self._workers, *loaders.values())
            self.fact(f"{kind} loaders", {**known, **loaders})

    def _note_zipped(self, kind: str, loaders: int) -> None:
        fewest: Any = self._facts.get(f"{kind} zipped", loaders)
        self.fact(f"{kind} zipped", min(fewest, loaders))

    def _is_slow(self, step: Stretch) -> bool:
        """Only asked of steps that would vanish into a row of many."""
        length, updated = outliers.length(step.sums), step.sums[UPDATES]
        mean, updating = self._recent.get(step.kind, (length, updated))
        limit = outliers.slow_above(mean)
        slow = (
            length > limit
            and outliers.regular_part(step.sums, mean, self._workers, updating < 0.9) > limit
        )
        self._recent[step.kind] = (
            mean + _RECENT * ((limit if slow else length) - mean),
            updating + _RECENT * (updated - updating),
        )
        steady = self._series.get((step.kind, ""))
        return slow and steady is not None and steady.count >= SINGLE_ROWS

    def add_stages(self, batch: Stages) -> None:
        key = batch.dataset, batch.first_batches
        with self._lock:
            if key not in self._stages and len(self._stages) >= _MOST_DATASETS:
                return
            total = self._stages[key] = added(self._stages.get(key), batch)
            if total.batches >= _REWRITE_AFTER * self._stages_written[key]:
                self._stages_written[key] = total.batches
                self.write(total)

    def flush(self) -> None:
        with self._lock:
            self.catch_up()
            for series in self._series.values():
                series.flush()
            for total in self._stages.values():
                self.write(total)


def added(total: Stages | None, more: Stages) -> Stages:
    if total is None:
        return more
    names = {**total.seconds, **more.seconds}
    timed = [part for part in (total, more) if part.batches]
    return total._replace(
        batches=total.batches + more.batches,
        samples=total.samples + more.samples,
        cpu=total.cpu + more.cpu,
        untimed=total.untimed + more.untimed,
        untimed_samples=total.untimed_samples + more.untimed_samples,
        untimed_seconds=total.untimed_seconds + more.untimed_seconds,
        seconds={n: total.seconds.get(n, 0.0) + more.seconds.get(n, 0.0) for n in names},
        shortest={n: min(part.shortest.get(n, 0.0) for part in timed) for n in names},
    )
