"""What watching records: entries that are only ever appended, so a killed program leaves them."""

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from truelap.system.rank_identity import Identity

if TYPE_CHECKING:
    from truelap.backends.backend import Activity

PHASES = ("data", "transfer", "forward", "backward", "communication", "optimizer", "other")
DATA, TRANSFER, FORWARD, BACKWARD, COMMUNICATION, OPTIMIZER, OTHER = range(len(PHASES))
# A row's sums continue with these. PACE is its length on the GPU's own timeline, which is known
# for PACED of its steps, and BLOCKED the part of that which its stream spent in communication.
COLUMNS = 14
PACE, PACED, BLOCKED, RAN, QUEUED, SAMPLES, UPDATES = range(len(PHASES), COLUMNS)

TRAINING, EVALUATION, LOADING, BETWEEN, LAP = "training", "evaluation", "loading", "between", "lap"
# Why a step may not be a steady one. A step that is UNDIFFERENTIATED had gradients on but no
# backward pass, before any training: inference, or a trial call of the model.
EPOCH_START, CUT_SHORT, TRACED, SLOW = "epoch start", "cut short", "traced", "slow"
UNDIFFERENTIATED = "undifferentiated"

SINGLE_ROWS = 1024
# A run's folder has files named by pid: a journal, a rank's heartbeat, a child's exit status, and
# a sign that --steps has stopped the process.
JOURNAL, BEAT, STATUS, STOPPED = ".journal", ".beat", ".status", ".stopped"

Line = tuple[str, int]
"""A file and a line number."""


class Place(NamedTuple):
    """Where the loop's thread was."""

    line: Line
    """In the loop itself."""
    callee: str
    """The user's function that was running beneath it, if any."""
    inner: Line | None
    """The innermost line beneath it that is the user's, or else a library's."""
    iterating: bool
    """Whether the line is the loop's own `for`."""


class Row(NamedTuple):
    """The sums over `steps` steps of one kind, or passes through one lap."""

    kind: str
    label: str
    """Why the steps stand apart, if they do; a lap's name."""
    first: int
    steps: int
    sums: Sequence[float]
    places: dict[Place, float]
    """Seconds of "other" that samples found at each."""


class Traced(NamedTuple):
    """What the GPU did for one step. Sequences go by phase."""

    kind: str
    updated: bool
    device: Sequence[float]
    busy: float | None = None
    """None if `device` was read from events, and so includes the gaps between kernels."""
    exposed: float = 0.0
    """Communication with no other work beside it."""
    launches: int = 0
    waits: Sequence[float] = ()
    waiting: Sequence[tuple[int, Place, float]] = ()


class Opening(NamedTuple):
    """A run's first steps, as spans with a name, a start and an end."""

    steps: Sequence[tuple[str, float, float]]
    phases: Sequence[tuple[str, float, float]]
    laps: Sequence[tuple[str, float, float]]
    epoch: float
    """What turns their times into seconds since 1970."""


class Window(NamedTuple):
    """The first traced steps, on the same clock."""

    work: "Sequence[Activity]"
    launches: int
    """Before `work` was cut to its limit."""
    waits: Sequence[tuple[float, float]]


class Stages(NamedTuple):
    """The timed batches of one dataset so far. A later entry replaces an earlier one."""

    dataset: int
    first_batches: bool
    batches: int
    samples: int
    cpu: float
    seconds: dict[str, float]
    shortest: dict[str, float]
    """The least that each stage took for a batch."""
    untimed: int = 0
    untimed_samples: int = 0
    untimed_seconds: float = 0.0
    """Of further batches, which were timed only as a whole."""


class Beat(NamedTuple):
    identity: Identity
    started: float
    collectives: int
    """Those that it has begun; -1 before it has asked to join a group."""
    steps: int
    communicating: bool
    stalled: float
    """Seconds since the counts changed."""
    place: Place | None


class Fact(NamedTuple):
    name: str
    value: Any


Entry = Row | Traced | Stages | Fact
Write = Callable[[Entry], None]


def facts_in(entries: Sequence[Entry]) -> dict[str, Any]:
    return {entry.name: entry.value for entry in entries if isinstance(entry, Fact)}


class Series:
    """The first steps get a row each. Later rows grow, so a billion steps need 8,000."""

    def __init__(self, kind: str, label: str, write: Write) -> None:
        self._kind, self._label, self._write = kind, label, write
        self._first, self._steps = 0, 0
        self._sums: Sequence[float] = ()
        self._places: dict[Place, float] = {}
        self.count = 0

    def add(self, number: int, sums: Sequence[float], places: Mapping[Place, float]) -> None:
        if self._steps:
            self._sums = list(map(add, self._sums, sums))
            for place, seconds in places.items():
                self._places[place] = self._places.get(place, 0.0) + seconds
        else:
            self._first, self._sums, self._places = number, sums, dict(places)
        self._steps += 1
        self.count += 1
        if self._steps >= 2 * self.count // (SINGLE_ROWS + 1):
            self.flush()

    def flush(self) -> None:
        steps, self._steps = self._steps, 0
        if steps:
            self._write(Row(self._kind, self._label, self._first, steps, self._sums, self._places))


class JournalFile:
    """One process's journal. It is made by the first entry."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, f"{os.getpid()}-{os.urandom(4).hex()}{JOURNAL}")
        self._file: int | None = None

    def write(self, entry: Entry) -> None:
        if self._file is None:
            self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(self._file, pickle.dumps(entry, 4))


def read(path: Path) -> list[Entry]:
    """Only for the private folder of a run. The last entry may have been cut off."""
    entries = []
    with open(path, "rb") as file, suppress(EOFError, pickle.UnpicklingError):
        while True:
            entries.append(pickle.load(file))
    return entries


def beats(folder: Path) -> dict[int, Beat]:
    return {int(path.stem): pickle.loads(path.read_bytes()) for path in folder.glob(f"*{BEAT}")}


def processes(folder: Path, statuses: Mapping[int, int]) -> list[list[Entry]]:
    """Each one's entries, with what is known of it from outside as further facts."""
    found: dict[int, list[Entry]] = {}
    for path in sorted(folder.glob(f"*{JOURNAL}")):
        found.setdefault(int(path.stem.partition("-")[0]), []).extend(read(path))
    for pid, beat in beats(folder).items():
        found.setdefault(pid, []).append(Fact("beat", beat))
    for pid, entries in found.items():
        status = statuses.get(pid)
        with suppress(OSError, ValueError):
            status = int((folder / f"{pid}{STATUS}").read_text())
        stopped = (folder / f"{pid}{STOPPED}").exists()
        entries += [Fact("pid", pid), Fact("status", status), Fact("stopped", stopped)]
    return list(found.values())
