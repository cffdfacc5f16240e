"""Finding the modules in compiled code, where no module is called.

A compiled graph still runs most matrix products, convolutions and attention as PyTorch's
operators. They are matched, in order, with those of an uncompiled step. A fused kernel between two
of them is billed to the smallest module that holds both. That needs nothing from the compiler, so
it works when the graphs come from its cache.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby, pairwise, takewhile

from truelap.trace.cells import PYTHON, Cell, Origin, Slice

_PADDED_TO = 64  # Inductor pads a matrix's sides, by less than this


def with_modules(slices: Sequence[Slice], uncompiled: Sequence[Cell]) -> list[Slice]:
    """One step's slices, with the origins that `uncompiled` has for the same operators."""
    known, found = defaultdict[Hashable, list[Origin]](list), defaultdict[Hashable, list[int]](list)
    for each in (each for each in uncompiled if each.origin.compiled):
        known[_key(each)].append(each.origin)
    for index, piece in enumerate(slices):
        if piece.cell and piece.begins_call and piece.cell.origin.compiled:
            found[_key(piece.cell)].append(index)
    # Where the counts differ, the compiler has changed the operators, and a match would be a guess.
    matches = (
        zip(found[k], known[k], strict=True) for k in known if k and len(found[k]) == len(known[k])
    )
    anchors = dict(pair for pairs in matches for pair in pairs)
    moved = _with_overhead_spread(slices)
    for _, group in groupby(sorted(anchors), key=lambda index: _origin(slices[index])):
        for before, after in pairwise(group):
            holder = _holder(anchors[before].module, anchors[after].module)
            for index in range(before + 1, after):
                if (cell := slices[index].cell) and cell.origin == _origin(slices[before]):
                    origin = cell.origin if holder is None else cell.origin._replace(module=holder)
                    moved[index] = moved[index]._replace(cell=cell._replace(origin=origin))
    for index, origin in anchors.items():
        if cell := slices[index].cell:
            moved[index] = moved[index]._replace(cell=cell._replace(origin=origin))
    return moved


def _with_overhead_spread(slices: Sequence[Slice]) -> list[Slice]:
    """Share the cost of tracing a graph's Python among the gaps between its operators, by length.

    It is counted for the graph as a whole, and each gap must take its share to its module.
    """
    gaps = defaultdict[Cell, dict[int, float]](dict)
    for index, (piece, following) in enumerate(pairwise(slices)):
        if piece.cell and piece.cell.origin.compiled and piece.cell.operator == PYTHON:
            gaps[piece.cell][index] = max(0.0, following.start - piece.start)
    spread = list(slices)
    for lengths in gaps.values():
        rate = sum(slices[index].overhead for index in lengths) / (sum(lengths.values()) or 1)
        for index, length in lengths.items():
            spread[index] = slices[index]._replace(overhead=rate * length)
    return spread


def as_compiled(uncompiled: Sequence[Cell], compiled: Iterable[Cell]) -> list[Cell]:
    """The cells that ran in place of these. The compiler may turn an addmm into an mm, say."""
    ran = {(cell.origin, _key(cell)): cell for cell in compiled if _key(cell)}
    return [
        ran.get((cell.origin, _key(cell)), Cell(cell.origin, "")) if cell.origin.compiled else cell
        for cell in uncompiled
    ]


def is_matched(cell: Cell) -> bool:
    """Whether an operator is of a kind that is matched with the uncompiled step's."""
    return _key(cell) is not None


def _origin(piece: Slice) -> Origin | None:
    return piece.cell.origin if piece.cell else None


def _key(cell: Cell) -> Hashable:
    """What stays the same of an operator when it is compiled; None for other operators."""
    name, shapes = cell.operator, cell.shapes
    if name in ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"):
        matrices = [shape for shape in shapes if len(shape) > 1]
        left, right = matrices[1:3] if "add" in name and _has_bias(matrices) else matrices[:2]
        sides = sorted(-(-side // _PADDED_TO) for side in (*left, right[-1]))
        return cell.origin.backward, "matrices", *sides
    if not name.startswith("aten::"):  # a fused kernel may be named after such an operator
        return None
    if "convolution" in name:
        return cell.origin.backward, "convolution", *shapes[:2]
    return (cell.origin.backward, "attention", *shapes[:1]) if "attention" in name else None


def _has_bias(matrices: Sequence[tuple[int, ...]]) -> bool:
    """Whether the first of an addmm's matrices is what it adds, and not its left factor."""
    output = (*matrices[0][:-1], matrices[1][-1])
    return len(matrices) > 2 and not (len(matrices) == 3 and matrices[2] == output != matrices[0])


def _holder(one: str | None, other: str | None) -> str | None:
    if one is None or other is None:
        return None
    pairs = zip(one.split("."), other.split("."), strict=False)
    return ".".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
