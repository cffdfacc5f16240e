"""Reading a running program's vitals between steps, and looking for the holder of a leak."""

import sys

from truelap.backends import pytorch
from truelap.introspect import holders
from truelap.introspect.control_flow import frames_from
from truelap.introspect.source_lines import USER, owner_of
from truelap.introspect.vitals import Vitals, VitalsReader
from truelap.system.host_memory import spare_bytes
from truelap.watching.journal import Leak
from truelap.watching.journal_writer import JournalWriter
from truelap.watching.steps import Period

_SHORTEST_PAUSE = 0.04  # seconds between readings, which take about 0.1 ms
_READINGS_PER_AGE = 40  # the pause is the run's age over this, so a year needs 700 readings
_SETTLED = 3  # steps, by which the optimizer's state and the allocators' pools are there
_SUSPECT = 16 << 20  # bytes of growth for the first census; each later one waits for twice as much


class VitalsLog:
    def __init__(self, journal: JournalWriter) -> None:
        self.reader, self._journal = VitalsReader(), journal
        self._began = 0.0
        self.has_retries = False  # from the allocator's first retry on, each step is asked about
        self._retries: int | None = None
        self._base: Vitals | None = None
        self._census: dict[str, holders.Holding] = {}
        self._suspect = _SUSPECT

    def note(self, steps: int, now: float, gpu: str | None, running: Period) -> float:
        """Take a reading, and return the time at which the next one is due."""
        vitals = self.reader.read(steps, now, gpu)
        self._journal.write(vitals)
        self._retries = vitals.retries if self._retries is None else self._retries
        self.has_retries |= vitals.retries > self._retries
        if self._base is None or steps <= _SETTLED:
            self._base = vitals
        growth = max(
            vitals.host_bytes - self._base.host_bytes, vitals.gpu_bytes - self._base.gpu_bytes
        )
        if growth >= self._suspect:
            self._base, self._suspect = vitals, 2 * self._suspect
            running.traced = True  # the search takes some milliseconds of this step
            self._look_for_holder(growth, vitals)
        self._began = self._began or now
        return now + max(_SHORTEST_PAUSE, (now - self._began) / _READINGS_PER_AGE)

    def retried(self, gpu: str) -> bool:
        """Whether the allocator has retried since the last call."""
        before, self._retries = self._retries, pytorch.allocator_state(gpu)[1]
        return self._retries != before

    def _look_for_holder(self, growth: int, vitals: Vitals) -> None:
        before, self._census = self._census, holders.census(holders.variables_of(sys._getframe()))
        code = (frame.f_code for frame in frames_from(sys._getframe()))
        users = [each for each in code if owner_of(each.co_filename) == USER]
        holder = holders.that_grew(before, self._census, growth, users)
        self._journal.facts.leak = Leak(vitals.host_bytes + spare_bytes(), holder)
