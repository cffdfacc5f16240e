"""A profile's tables and timeline, from the cells of a live step or of a saved trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

from truelap.features.profiling.result import Cost
from truelap.features.profiling.rows import Books, ancestry, is_operator, part_of
from truelap.trace.cells import UNKNOWN, Cell, Slice
from truelap.trace.model import Shapes
from truelap.trace.timeline import Span

_MOST_ROWS = 200  # of shapes or laps; those that change from step to step would make thousands

Dtypes = Mapping[tuple[str, Shapes], str | None]  # by operator and shapes


def common_tables(books: Books, dtypes: Dtypes) -> dict[str, Any]:
    """Those fields of a `Profile` that need nothing but the cells."""
    shapes = replace(books, saved=None).rows(lambda cell: _with_shapes(cell, dtypes))
    tallies = books.tallies.values()
    return {
        "clock": "device" if books.on_device else "host",
        "total": sum(tally.device if books.on_device else tally.host for tally in tallies),
        "unattributed": books.rows(_if_unknown).get(UNKNOWN, Cost()).time,
        "parts": books.rows(part_of),
        "laps": dict(islice(books.rows(lambda cell: set(cell.origin.laps)).items(), _MOST_ROWS)),
        "operators": _operators(books, shapes),
        "shapes": dict(islice(shapes.items(), _MOST_ROWS)),
        "kernels": books.kernels(),
    }


def module_rows(
    books: Books, classes: Mapping[str, str], calls: Mapping[str | None, float]
) -> dict[str, Cost]:
    def holders(cell: Cell) -> Iterator[str]:
        module = cell.origin.module
        return iter(()) if module is None else ancestry(module, "" in classes)

    def if_unsplit(cell: Cell) -> list[str]:
        module = cell.origin.module
        return [module] if module is not None and books.is_unsplit(cell) else []

    rows, unsplit = books.rows(holders), books.rows(if_unsplit)
    return {
        name: replace(
            rows[name],
            calls=round(calls.get(name, 0), 3),
            about=kind,
            unsplit=unsplit.get(name, Cost()).time,
        )
        for name, kind in classes.items()
        if name in rows
    }


def line_rows(books: Books, text_of: Callable[[str], str]) -> dict[str, Cost]:
    rows = books.rows(lambda cell: filter(None, [cell.origin.line]))
    return {name: replace(rows[name], about=text_of(name)) for name in rows}


def _if_unknown(cell: Cell) -> list[str]:
    return [UNKNOWN] if cell.origin.module is None and cell.origin.part == UNKNOWN else []


def _operators(books: Books, shapes: Mapping[str, Cost]) -> dict[str, Cost]:
    longest = dict(name.partition(" ")[::2] for name in reversed(list(shapes)))
    rows = replace(books, saved=None).rows(lambda cell: [cell.operator])
    # Compiled code may have no operator for FLOPs that were counted without the compiler.
    ran = {name: cost for name, cost in rows.items() if cost.time or cost.host or cost.calls}
    return {name: replace(cost, about=longest.get(name, "")) for name, cost in ran.items()}


def _with_shapes(cell: Cell, dtypes: Dtypes) -> list[str]:
    shapes = ", ".join("x".join(map(str, shape)) for shape in cell.shapes[:3])
    words = cell.operator, dtypes.get((cell.operator, cell.shapes)), shapes
    return [" ".join(filter(None, words))] if is_operator(cell) else []


def module_spans(slices: Sequence[Slice]) -> Iterator[Span]:
    """A span for each stretch in which the host stays within a module, at every level."""
    running: dict[str, float] = {}
    origin = None
    for piece, following in pairwise(slices):
        if piece.cell and piece.cell.origin != origin:
            origin = piece.cell.origin
            names = [origin.part] if origin.module is None else list(ancestry(origin.module, False))
            labels = [f"{name} (backward)" if origin.backward else name for name in names]
            for label in running.keys() - labels:
                yield Span(label, running.pop(label), piece.start)
            running |= {label: piece.start for label in labels if label not in running}
        if following is slices[-1]:
            yield from (Span(label, start, following.start) for label, start in running.items())
