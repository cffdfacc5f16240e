"""Where in the program each thread of a trace is at each moment."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import repeat

import numpy as np

from truelap.trace import cells
from truelap.trace.cells import (
    BACKWARD,
    COMMUNICATION,
    DATA,
    FORWARD,
    LOSS,
    OUTSIDE,
    UNKNOWN,
    Origin,
    Stretch,
)
from truelap.trace.exported.columns import (
    Column,
    Covered,
    Layer,
    Rows,
    each_row,
    innermost,
    middles,
)
from truelap.trace.exported.event_tables import Events
from truelap.trace.exported.module_tree import ModuleTree
from truelap.trace.exported.passes_in_file import Autograd
from truelap.trace.exported.vocabulary import Kind

_SHORTEST_WAIT = 3e-4  # seconds without an operator; in less, a thread may only be running Python
_JUST_BEFORE = 1e-7  # seconds
_DEEPEST_LAP = 16  # levels of record_function
_PARTS = OUTSIDE, FORWARD, BACKWARD, COMMUNICATION, cells.OPTIMIZER, DATA, cells.COMPILING
# A module that a DataLoader calls is a transform, and one that the compiler calls is only traced.
_OUTSIDE_THE_MODEL = _PARTS.index(DATA), _PARTS.index(cells.COMPILING)
_NODE = -1  # the place of the nodes' layer among a thread's layers


class Places:
    """Each kind of range is a layer of its own, since ranges of two kinds need not nest."""

    def __init__(self, events: Events, autograd: Autograd, threads: list[int]) -> None:
        """`threads` begins with the main one."""
        self._events, self._autograd = events, autograd
        self._laps: dict[tuple[str, ...], int] = {(): 0}
        self._lap_names: list[tuple[str, ...]] = [()]
        self.origin = cache(self._origin)
        self._waits, tree = self._waits_for_ranks(), ModuleTree(events.labels)
        self._layers = {thread: self._layers_of(thread, tree) for thread in threads}
        self._names, self.classes = tree.named()
        self._node_origins: list[Origin | None] = [None]
        numbers = self._number_nodes()
        for thread, layers in self._layers.items():
            own = autograd.nodes["thread"] == thread
            spans = each_row(autograd.nodes["start"][own], autograd.nodes["end"][own], numbers[own])
            layers[_NODE] = innermost(spans, self._within_node)

    def changes(self, thread: int) -> Iterator[Column]:
        return (layer.moments[1:] for layer in self._layers[thread])

    def stretches(self, thread: int, start: float, end: float) -> list[Stretch]:
        """While autograd's own thread works, the main one only waits for it, and so is paused."""
        layers, autograd = self._layers[thread], self._autograd
        inside = (own.moments[slice(*np.searchsorted(own.moments, (start, end)))] for own in layers)
        moments = np.unique(np.concatenate([[start], *inside]))
        runs = np.full(len(moments), True)
        if autograd.main != autograd.thread and thread in (autograd.main, autograd.thread):
            runs = autograd.backward.holds(moments) == (thread == autograd.thread)
        rows = each_row(moments, runs, *(layer.at(moments) for layer in layers))
        found = [Stretch(at, self.origin(*row) if is_on else None) for at, is_on, *row in rows]
        return [*found, Stretch(end, None)]

    def phases_at(self, moments: Column) -> list[str]:
        """For a moment in a wait for other ranks, it is the phase that led to the wait."""
        layers, waits = self._layers[self._autograd.main], self._waits
        began = np.append(waits.starts, 0.0)[np.searchsorted(waits.starts, moments, "right") - 1]
        moments = np.where(waits.holds(moments), began - _JUST_BEFORE, moments)
        rows = each_row(
            self._autograd.backward.holds(moments), *(own.at(moments) for own in layers)
        )
        return [
            BACKWARD if in_pass else cells.phase_of(self.origin(*row)) for in_pass, *row in rows
        ]

    def module_calls(self, spans: Covered) -> Counter[str | None]:
        """How often each module is called in those spans, other than in a backward pass."""
        calls = Counter[str | None]()
        for modules, *_ in self._layers.values():
            moments, numbers = modules.moments[1:], modules.numbers[1:]
            # A return leads to the caller, which has a lower number.
            counts = (np.diff(modules.numbers) > 0) & spans.holds(moments)
            counts &= ~self._autograd.backward.holds(moments)
            for number, count in each_row(*np.unique(numbers[counts], return_counts=True)):
                calls[self._names[number]] += count
        return calls

    def _layers_of(self, thread: int, tree: ModuleTree) -> list[Layer]:
        """In the order of `_origin`'s parameters."""

        def own(kind: Kind) -> Rows:
            return (rows := self._events.tables[kind])[rows["thread"] == thread]

        def spans(rows: Rows, first: int = 0) -> Iterator[tuple[float, float, int]]:
            return each_row(rows["start"], rows["end"], rows["label"] + first)

        parts = innermost(sorted(self._parts(thread, own(Kind.PART)), key=lambda s: (s[0], -s[1])))
        modules = own(Kind.MODULE)
        modules = modules[~np.isin(parts.at(middles(modules)), _OUTSIDE_THE_MODEL)]
        laps = self._events.tables[Kind.LAP]
        heeded = [thread, self._autograd.main] if thread == self._autograd.thread else [thread]
        return [
            innermost(spans(modules), tree.within),
            parts,
            innermost(spans(own(Kind.FUNCTION), 1)),
            innermost(spans(laps[np.isin(laps["thread"], heeded)]), self._within_lap),
            innermost(spans(own(Kind.COMPILED), 1)),
            innermost(()),
        ]

    def _parts(self, thread: int, marked: Rows) -> Iterator[tuple[float, float, int]]:
        """With a closure, an optimizer's step holds the passes. The inner span counts."""
        for start, end, label in each_row(marked["start"], marked["end"], marked["label"]):
            yield start, end, _PARTS.index(self._events.labels[label])
        autograd = self._autograd
        found = {BACKWARD: autograd.backward} if thread in (autograd.main, autograd.thread) else {}
        if thread == autograd.main:
            found |= {FORWARD: autograd.forward, COMMUNICATION: self._waits}
        for part, own in found.items():
            yield from zip(own.starts.tolist(), own.ends.tolist(), repeat(_PARTS.index(part)))

    def _waits_for_ranks(self) -> Covered:
        """Gloo works on its own threads, so a wait shows as a gap while a collective is running."""
        tables = self._events.tables
        collectives = Covered(tables[Kind.COLLECTIVE]["start"], tables[Kind.COLLECTIVE]["end"])
        if not len(collectives.starts):
            return collectives
        work = np.concatenate([tables[k] for k in (Kind.OPERATOR, Kind.NODE, Kind.PART)])
        work = work[work["thread"] == self._autograd.main]
        other_time = Covered(
            np.concatenate((work["start"], [-1.0], collectives.ends)),
            np.concatenate((work["end"], collectives.starts, [collectives.ends[-1]])),
        )
        starts, ends = other_time.ends[:-1], other_time.starts[1:]
        return Covered(starts[is_long := ends - starts >= _SHORTEST_WAIT], ends[is_long])

    def _within_lap(self, outer: int, label: int) -> int:
        names = (*self._lap_names[outer], self._events.labels[label])[:_DEEPEST_LAP]
        if names not in self._laps:
            self._laps[names] = len(self._lap_names)
            self._lap_names.append(names)
        return self._laps[names]

    def _number_nodes(self) -> Column:
        """For each node, the index into `_node_origins` of where its forward operator ran."""
        autograd, known = self._autograd, dict[Origin, int]()

        def number_of(origin: Origin) -> int:
            if origin not in known:
                known[origin] = len(self._node_origins)
                self._node_origins.append(origin)
            return known[origin]

        numbers = np.full(len(autograd.nodes), number_of(Origin(part=UNKNOWN)))
        for thread, layers in self._layers.items():
            own = autograd.makers["thread"] == thread
            moments = middles(autograd.makers[own])
            rows = each_row(*(layer.at(moments) for layer in layers))
            numbers[own] = np.fromiter((number_of(self.origin(*row)) for row in rows), int)
        # A node that accumulates a gradient has no number. It runs right after one that feeds it.
        numbered = np.where(autograd.nodes["number"] >= 0, np.arange(len(numbers)), 0)
        return numbers[np.maximum.accumulate(numbered)]

    def _within_node(self, outer: int, inner: int) -> int:
        origin = self._node_origins[inner]
        return outer if outer and origin and origin.module is None else inner

    def _origin(
        self, module: int, in_part: int, function: int, laps: int, compiled: int, node: int
    ) -> Origin:
        name, part = self._names[module], _PARTS[in_part]
        line = self._events.labels[function - 1][0] if function else None
        backward, is_compiled = part == BACKWARD or bool(node), bool(compiled)
        if part == cells.COMPILING:
            return Origin(None, part, backward, line, self._lap_names[laps])
        if made := self._node_origins[node]:
            part, is_compiled = made.part if self.classes else BACKWARD, made.compiled
            if name is None:  # otherwise a checkpoint is recomputing that module
                name, line = made.module, made.line
        elif self.classes and part in (FORWARD, BACKWARD):
            part = LOSS if part == FORWARD and not compiled else OUTSIDE
        if part == COMMUNICATION:
            name = None
        part = part if name is None else OUTSIDE
        return Origin(name, part, backward, line, self._lap_names[laps], is_compiled)
