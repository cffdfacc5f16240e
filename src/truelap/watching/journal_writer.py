"""Booking finished steps, laps and loader stages in the journal, in bounded space."""

import threading
from collections import Counter, deque

from truelap.watching import outliers
from truelap.watching.journal import (
    LAP,
    OTHER,
    SINGLE_ROWS,
    SLOW,
    TRACED,
    UPDATES,
    JournalledFacts,
    Loaders,
    ProcessFacts,
    StageTimes,
    SumsWriter,
    Write,
)
from truelap.watching.steps import Period

_MOST_LAPS, _MOST_DATASETS = 256, 128
_FURTHER_LAPS = "(further names)"
_RECENT = 0.01  # the weight of a step in the running means
_REWRITE_AFTER = 1.25
_AT_ONCE, _SHORT = 32, 2e-3
_WORTH_NAMING, _LEAST_OTHER = 0.1, 5e-4


class JournalWriter:
    def __init__(self, write: Write) -> None:
        self.write = write
        self.facts: ProcessFacts = JournalledFacts(write)
        self._workers = 0
        self._series: dict[tuple[str, str], SumsWriter] = {}
        self._recent: dict[str, tuple[float, float]] = {}
        self._loaders: dict[str, Loaders] = {}
        self._stages: dict[tuple[int, bool], StageTimes] = {}
        self._stages_written: Counter[tuple[int, bool]] = Counter()
        self._waiting: deque[Period] = deque()
        self._laps, self._timed, self._at_once = 0, 0, 1
        self._other = self._total = 0.0
        self._lock = threading.RLock()  # laps and stages come from any thread

    def book(self, period: Period) -> None:
        """Very short steps wait for each other, as booking many at once is quicker."""
        self._waiting.append(period)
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

    def _book(self, period: Period) -> None:
        kind, label, sums = period.kind, period.label, period.sums
        if kind != LAP:
            if period.number and label != TRACED:
                self._timed += 1
                self._other += sums[OTHER]
                self._total += outliers.host_time(sums)
            if period.loaders:
                self._note_loaders(period)
            label = label or (SLOW if self._is_slow(period) else "")
        elif (kind, label) not in self._series:
            self._laps += 1
            label = label if self._laps <= _MOST_LAPS else _FURTHER_LAPS
        if (series := self._series.get((kind, label))) is None:
            series = self._series[kind, label] = SumsWriter(kind, label, self.write)
        series.add(series.count if kind == LAP else period.number, sums, period.places)

    def _note_loaders(self, step: Period) -> None:
        known = loaders = self._loaders.get(step.kind) or Loaders(step.kind, {})
        if (
            not step.loaders.items() <= known.workers.items()
            and len(known.workers) < _MOST_DATASETS
        ):
            self._workers = max(self._workers, *step.loaders.values())
            loaders = loaders._replace(workers={**known.workers, **step.loaders})
        if step.number.bit_count() == 1:  # at steps 1, 2, 4, 8 and so on
            loaders = loaders._replace(
                zipped=min(known.zipped or _MOST_DATASETS, len(step.loaders))
            )
        if loaders != known:
            self._loaders[step.kind] = loaders
            self.write(loaders)

    def _is_slow(self, step: Period) -> bool:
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

    def add_stages(self, batch: StageTimes) -> None:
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


def added(total: StageTimes | None, more: StageTimes) -> StageTimes:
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
