"""Writing finished steps, laps and loader stages to the journal, in bounded space."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from operator import add

from truelap.watching import journal
from truelap.watching.journal import LAP, Loaders, Place, Setting, StageTimes, StepSums, Write
from truelap.watching.outliers import length, slow_above, without_bursts
from truelap.watching.steps import Period

_SINGLE_ROWS = 1024  # steps that get a row each; later rows grow, so a billion steps need 8,000
_MOST_LAPS = 256  # lap names, to bound memory; later ones share the name below
_FURTHER_LAPS = "(further names)"
_MOST_DATASETS = 128  # to bound memory in a program that keeps making datasets
_MOST_SETTINGS = 64  # changes of a loader's workers or batch size, likewise
_STRONGER_LABELS = (journal.EPOCH_START, journal.CUT_SHORT)  # than that of a traced step
_MOST_PLACES = 32  # source lines in a row; beyond that, those within the model are left out
_SLOW_FOR_GOOD = 8  # slow steps in a row, which show that the speed has changed
_RECENT_STEPS = 100  # about as many as the running means span
_RECENT_WEIGHT = 1 / _RECENT_STEPS
_PHASE_COLUMNS = len(journal.PHASES)
_REWRITE_GROWTH = 1.25  # times the batches last written, so that stage totals take few entries
_SHORT_STEP = 2e-3  # seconds; shorter steps are written in groups, which is quicker
_GROUP_SIZE = 32  # short steps that are written together
_LARGE_OTHER_SHARE = 0.1  # of a step; with less "other", its lines are not worth many samples
_LARGE_OTHER = 5e-4  # seconds a step, likewise


class _SumsWriter:
    """Adds up the steps of one kind and label, and writes them as rows."""

    def __init__(self, kind: str, label: str, write: Write) -> None:
        self._kind, self._label, self._write = kind, label, write
        self._first, self._steps = 0, 0
        self._sums: Sequence[float] = ()
        self._places: dict[Place, float] = {}
        self._overheads: journal.Overheads = {}
        self.count = 0

    def add(self, number: int, period: Period) -> None:
        if self.count < _SINGLE_ROWS:
            self.count += 1
            figures = number, 1, period.sums, period.places or {}, period.overheads or {}
            self._write(StepSums(self._kind, self._label, *figures))
            return
        if self._steps:
            self._sums = list(map(add, self._sums, period.sums))
        else:
            self._first, self._sums, self._places, self._overheads = number, period.sums, {}, {}
        for place, seconds in period.places.items():
            is_wanted = place.phase == journal.OTHER or len(self._places) < _MOST_PLACES
            if is_wanted or place in self._places:
                self._places[place] = self._places.get(place, 0.0) + seconds
        if period.overheads:
            self._overheads = journal.added_overheads(self._overheads, period.overheads)
        self._steps += 1
        self.count += 1
        if self._steps >= 2 * self.count // (_SINGLE_ROWS + 1):
            self.flush()

    def flush(self) -> None:
        steps, self._steps = self._steps, 0
        if steps:
            figures = self._first, steps, self._sums, self._places, self._overheads
            self._write(StepSums(self._kind, self._label, *figures))


class JournalWriter:
    def __init__(self, write: Write) -> None:
        self.write = write
        self.facts: journal.ProcessFacts = journal.JournalledFacts(write)
        self._workers, self._has_traced = 0, False
        self._noted: object = None  # the loaders of the last step that had any
        self._series: dict[tuple[str, str], _SumsWriter] = {}
        self._recent: dict[str, tuple[float, float]] = {}
        self._loaders: dict[str, Loaders] = {}
        self._stages: dict[tuple[int, bool], StageTimes] = {}
        self._stages_written: Counter[tuple[int, bool]] = Counter()
        self._waiting: deque[Period] = deque()
        self._laps = Counter[str]()
        self._timed, self._group_size, self._slow_in_a_row = 0, 1, 0
        self._other = self._total = 0.0
        self._lock = threading.RLock()  # laps and stages come from any thread

    def book(self, period: Period) -> None:
        """Take a finished step or lap. Very short ones wait, to be written in a group."""
        self._waiting.append(period)
        if len(self._waiting) >= self._group_size:
            self.write_waiting()

    def write_waiting(self) -> None:
        with self._lock:
            while self._waiting:
                self._add(self._waiting.popleft())
            short = self._timed > _GROUP_SIZE and self._total < _SHORT_STEP * self._timed
            self._group_size = _GROUP_SIZE if short else 1

    def other_is_large(self) -> bool:
        """True until a step shows otherwise, unless the first are traced, which samples them."""
        if not self._timed:
            return not self._has_traced
        return self._other >= max(_LARGE_OTHER_SHARE * self._total, _LARGE_OTHER * self._timed)

    def _add(self, period: Period) -> None:
        kind, label, number = period.kind, period.label, period.number
        if kind in journal.NOT_STEPS:
            kind, label, number = self._place_of(period)
        else:
            if period.traced and number:
                self._has_traced = True
                label = label if label in _STRONGER_LABELS else journal.TRACED
            elif number:
                self._timed += 1
                self._other += period.sums[journal.OTHER]
                self._total += sum(period.sums[:_PHASE_COLUMNS])
            if period.loaders and (period.loaders is not self._noted or not number & (number - 1)):
                self._note_loaders(period)
            if not label and number >= _SINGLE_ROWS - _RECENT_STEPS and self._is_slow(period):
                label = journal.SLOW
        if (series := self._series.get((kind, label))) is None:
            series = self._series[kind, label] = _SumsWriter(kind, label, self.write)
        series.add(series.count if kind == journal.TOKEN else number, period)

    def _place_of(self, period: Period) -> tuple[str, str, int]:
        """The kind and label of a lap's or a token's rows, and a lap's number."""
        is_traced, label = bool(period.within and period.within.traced), period.label
        if period.kind == journal.TOKEN:
            is_traced &= label == journal.NEXT_TOKEN
            return journal.TOKEN, journal.TRACED if is_traced else label, 0
        if label not in self._laps and len(self._laps) >= _MOST_LAPS:
            label = _FURTHER_LAPS
        self._laps[label] += 1
        return journal.TRACED_LAP if is_traced else LAP, label, self._laps[label] - 1

    def _note_loaders(self, step: Period) -> None:
        self._noted = step.loaders
        known = loaders = self._loaders.get(step.kind) or Loaders(step.kind, {})
        all_known = step.loaders.items() <= known.workers.items()
        if not all_known and len(known.workers) < _MOST_DATASETS:
            self._workers = max(self._workers, *step.loaders.values())
            loaders = loaders._replace(workers={**known.workers, **step.loaders})
        setting, known_ones = (
            Setting(step.number, max(step.loaders.values()), step.batch_size),
            known.settings,
        )
        if len(known_ones) < _MOST_SETTINGS and (
            not known_ones or known_ones[-1][1:] != setting[1:]
        ):
            loaders = loaders._replace(settings=(*known_ones, setting))
        if step.number.bit_count() == 1:  # at steps 1, 2, 4, 8 and so on
            zipped = min(known.zipped or _MOST_DATASETS, len(step.loaders))
            loaders = loaders._replace(zipped=zipped)
        if loaders is not known and loaders != known:
            self._loaders[step.kind] = loaders
            self.write(loaders)

    def _is_slow(self, step: Period) -> bool:
        """Whether a step is slow and would be hidden in a row of many. Analysis finds the rest."""
        time, updated = length(step.sums), step.sums[journal.UPDATES]
        mean, updating = self._recent.get(step.kind, (time, updated))
        limit = slow_above(mean)
        slow = time > limit and without_bursts(step.sums, mean, self._workers, updating) > limit
        self._recent[step.kind] = (
            mean + _RECENT_WEIGHT * ((limit if slow else time) - mean),
            updating + _RECENT_WEIGHT * (updated - updating),
        )
        steady = self._series.get((step.kind, ""))
        self._slow_in_a_row = self._slow_in_a_row + 1 if slow else 0
        if steady and self._slow_in_a_row >= _SLOW_FOR_GOOD:
            steady.flush()
            self._recent[step.kind], slow = (time, updating), False
        return slow and steady is not None and steady.count >= _SINGLE_ROWS

    def add_stages(self, batch: StageTimes) -> None:
        key = batch.dataset, batch.first_batches
        with self._lock:
            if key not in self._stages and len(self._stages) >= _MOST_DATASETS:
                return
            total = self._stages[key] = added(self._stages.get(key), batch)
            if total.batches >= _REWRITE_GROWTH * self._stages_written[key]:
                self._stages_written[key] = total.batches
                self.write(total)

    def flush(self) -> None:
        with self._lock:
            self.write_waiting()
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
