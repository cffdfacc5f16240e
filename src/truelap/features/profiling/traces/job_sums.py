"""Adding up a job's traces one at a time, so that only one is ever in memory."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from truelap.features.kernels.analysis import judged_launches, limits_by_operator
from truelap.features.profiling import tables
from truelap.trace import timeline
from truelap.trace.cells import COMMUNICATION, Amounts, Cell, Spent, amounts, phase_of
from truelap.trace.exported.columns import Covered
from truelap.trace.exported.event_tables import Events
from truelap.trace.exported.step_windows import Window
from truelap.trace.exported.traced_steps import Exchange, FileSteps, TracedStep
from truelap.trace.exported.vocabulary import Kind, Signature, WorkLabel
from truelap.trace.kernel_table import Kernel
from truelap.trace.model import Shapes
from truelap.trace.occupancy import multiprocessors_of
from truelap.trace.timeline import Span, Timeline


class StepTotals(NamedTuple):
    window: Window
    total: float  # on the file's clock
    exposed: float
    communicating: float
    collectives: dict[str, list[Exchange]]
    began: float | None  # the zero of its times, in seconds since 1970


@dataclass
class RankSums:
    file: str  # its first
    process: object
    steps: dict[str, StepTotals] = field(default_factory=dict)  # by name
    # Sums over the steps, by phase.
    host: Amounts = field(default_factory=amounts)
    device: Amounts = field(default_factory=amounts)


class JobSums:
    def __init__(self) -> None:
        self.ranks: dict[int, RankSums] = {}  # a process outside a job counts as rank 0
        self.size: int | None = None
        self.files: list[str] = []
        self.cut_short: list[str] = []
        self.malformed = 0
        self.tallies = defaultdict[Cell, Spent](Spent)  # over all steps of all ranks
        self.classes: dict[str, str] = {}
        self.module_calls = Counter[str | None]()
        self.functions: dict[str, str] = {}  # by their first lines
        self.dtypes: dict[tuple[str, Shapes], str | None] = {}
        self.kinds: set[Kind] = set()  # of the events that there were
        self.has_stacks = False
        self.gpus: dict[str, dict[str, Any]] = {}  # those that the files list
        self.used: dict[str, dict[str, Any]] = {}  # those that worked
        self.most_gpus = 0  # that worked for one process
        # Of the first file's last step.
        self.timeline: Timeline | None = None
        self.limits: dict[str, tuple[Kernel, ...]] | str = "the trace has no kernels"

    def add(self, file: str, events: Events) -> None:
        steps = FileSteps(events)
        rank = self._rank_of(file, events, steps.windows)
        self._note_names(file, events, steps)
        for step in steps:
            rank.steps[step.window.name] = self._add_step(rank, step, events)
        if len(self.files) == 1:
            self.timeline = _timeline(step, events.header.rank)
            self.limits = _limits(step, self.used) if self.used else self.limits

    def _rank_of(self, file: str, events: Events, windows: list[Window]) -> RankSums:
        """A rank may have several files, as a schedule that repeats leaves them."""
        number, size = events.header.rank or (0, None)
        marked_by = np.unique(events.tables[Kind.STEP]["number"]).tolist()
        if len(marked_by) > 1:
            raise ValueError("it merges the steps of several processes; give each one's own file")
        process = events.labels[marked_by[0]] if marked_by else file
        if self.files and size != self.size:
            ranks = " and ".join(f"{each:,}" if each else "no" for each in (size, self.size))
            raise _other_job(self.files[0], f"they have {ranks} ranks")
        rank, self.size = self.ranks.setdefault(number, RankSums(file, process)), size
        if rank.process != process or any(window.name in rank.steps for window in windows):
            raise _other_job(rank.file, f"both are rank {number}" if size else "neither has a rank")
        return rank

    def _note_names(self, file: str, events: Events, steps: FileSteps) -> None:
        self.files.append(file)
        self.cut_short += [] if events.is_whole else [file]
        self.malformed += events.malformed
        self.has_stacks |= events.has_stacks
        self.kinds |= {kind for kind, rows in events.tables.items() if len(rows)}
        self.classes |= steps.places.classes
        edges = np.array([window.edges for window in steps.windows])
        self.module_calls += steps.places.module_calls(Covered(*edges.T))
        labels, self.gpus = events.labels, self.gpus | events.header.gpus
        self.dtypes |= {(s.name, s.shapes): s.dtype for s in labels if isinstance(s, Signature)}
        functions = np.unique(events.tables[Kind.FUNCTION]["label"]).tolist()
        self.functions |= dict(labels[label] for label in functions)
        used = sorted({work.activity.device for work in labels if isinstance(work, WorkLabel)})
        self.used |= {gpu: events.header.gpus.get(gpu, {"name": "GPU"}) for gpu in used}
        self.most_gpus = max(self.most_gpus, len(used))

    def _add_step(self, rank: RankSums, step: TracedStep, events: Events) -> StepTotals:
        on_device, total, exposed = len(events.tables[Kind.WORK]) > 0, 0.0, 0.0
        for cell, spent in step.tallies.items():
            self.tallies[cell].add(spent)
            phase, time = phase_of(cell.origin), spent.device if on_device else spent.host
            rank.host[phase] += spent.host
            rank.device[phase] += spent.device
            total, exposed = total + time, exposed + (time if phase == COMMUNICATION else 0.0)
        communication = exposed, step.communicating, step.collectives
        return StepTotals(step.window, total, *communication, events.began)


def _other_job(file: str, evidence: str) -> ValueError:
    return ValueError(f"it is from another job than {file}, as {evidence}; give one job's files")


def _timeline(step: TracedStep, rank: tuple[int, int] | None) -> Timeline | None:
    if not step.trace:
        return None
    modules = [span for slices in step.slices for span in tables.module_spans(slices)]
    name = (step.window.name or "the trace") + (f" of rank {rank[0]}" if rank else "")
    whole = Span(name, *step.window.edges)
    return timeline.of_profiled_step(modules, whole, step.trace.activities)


def _limits(
    step: TracedStep, gpus: dict[str, dict[str, Any]]
) -> dict[str, tuple[Kernel, ...]] | str:
    """Each operator's kernels with the limits that their launches show, or why there are none."""
    if len(gpus) > 1:
        return "the process uses several GPUs"
    if not step.trace:
        return "a step has too many events"
    gpu = multiprocessors_of(*gpus.values())
    if not (gpu and (judged := judged_launches(step.trace, {}, {}, gpu))):
        return "they need the grids and registers that the profiler records on NVIDIA GPUs"
    found = limits_by_operator(step.trace, [step.tallies], judged, gpus)
    return {
        operator: tuple(replace(kernel, local_bytes=None) for kernel in kernels)  # not in the file
        for operator, kernels in found.items()
    }
