"""Which thread runs the steps, when its backward passes run, and what each node differentiates."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from truelap.trace.exported.columns import ROW, Covered, Rows, are_outermost, middles
from truelap.trace.exported.vocabulary import Kind


@dataclass(frozen=True)
class Autograd:
    main: int  # the thread that runs the forward passes
    thread: int  # the one that runs most nodes; on a CPU that is `main`
    nodes: Rows
    makers: Rows  # each node's forward operator; one that is not in the file has the thread -1
    forward: Covered
    backward: Covered


def autograd_in(tables: Mapping[Kind, Rows]) -> Autograd:
    kinds = Kind.FORWARD, Kind.OPERATOR, Kind.MODULE, Kind.CALL, Kind.STEP
    main = _busiest(next((tables[kind] for kind in kinds if len(tables[kind])), None), 0)
    nodes = tables[Kind.NODE] if len(tables[Kind.NODE]) else tables[Kind.BARE_NODE]
    makers = _makers(nodes, tables[Kind.FORWARD], main)
    backward = _backward_passes(nodes, tables[Kind.OPERATOR], main)
    _as_in_the_next_pass(makers, nodes, backward)
    # A forward pass lasts from the first operator that is differentiated until its backward pass.
    firsts = backward.starts.copy()
    own_pass = np.searchsorted(backward.starts, nodes["start"], "right") - 1
    np.minimum.at(firsts, own_pass, makers["start"])
    firsts = np.maximum(firsts, np.append(0.0, backward.ends)[:-1])
    last = _without_backward(tables[Kind.FORWARD], main, backward.ends.max(initial=0.0))
    forward = Covered(
        np.append(firsts, last["start"][:1]), np.append(backward.starts, last["end"][-1:])
    )
    return Autograd(main, _busiest(nodes, main), nodes, makers, forward, backward)


def _as_in_the_next_pass(makers: Rows, nodes: Rows, backward: Covered) -> None:
    """A trace can begin between a forward and a backward pass, as Lightning's do."""
    count = np.count_nonzero(nodes["start"] <= backward.ends[:1].sum())
    if np.array_equal(nodes["label"][:count], nodes["label"][count : 2 * count]):
        lacking = np.flatnonzero(makers["thread"][:count] < 0)
        makers[lacking] = makers[lacking + count]


def _without_backward(marks: Rows, main: int, since: float) -> Rows:
    """The operators of a last forward pass, if sequence numbers still rise after `since`."""
    marks = marks[(marks["thread"] == main) & (marks["start"] >= since)]
    rises = np.flatnonzero(np.diff(marks["number"]) > 0)
    return marks[rises[0] :] if len(rises) else marks[:0]


def _busiest(rows: Rows | None, otherwise: int) -> int:
    return (
        int(np.bincount(rows["thread"]).argmax()) if rows is not None and len(rows) else otherwise
    )


def _makers(nodes: Rows, marks: Rows, main: int) -> Rows:
    """A node was made by the last operator that carried its sequence number.

    Each thread counts for itself. A node inside another comes from a checkpoint's recomputation,
    on its own thread.
    """
    makers = np.full(len(nodes), np.array((np.inf, np.inf, -1, 0, 0), ROW))
    threads = np.unique(nodes["thread"]).tolist()
    wanted = np.full(len(nodes), main)
    for thread in threads:
        own = np.flatnonzero(nodes["thread"] == thread)
        wanted[own[~are_outermost(nodes[own])]] = thread
    for thread in dict.fromkeys([main, *np.unique(marks["thread"]).tolist()]):
        if not len(made := marks[marks["thread"] == thread]):
            continue
        made = made[np.argsort(made["number"], kind="stable")]
        last = made[np.searchsorted(made["number"], nodes["number"], "right") - 1]
        fits = (last["number"] == nodes["number"]) & (last["start"] <= nodes["start"])
        is_forward_thread = thread == main or thread not in threads  # as with DataParallel
        fits &= (wanted == thread) | ((wanted == main) & (makers["thread"] < 0) & is_forward_thread)
        makers[fits] = last[fits]
    return makers


def _backward_passes(nodes: Rows, operators: Rows, main: int) -> Covered:
    """A pass goes on until the main thread runs an operator that is in no node."""
    is_main = operators["thread"] == main
    # DDP ends a pass with operators that are in no node.
    late = operators[~is_main & np.isin(operators["thread"], nodes["thread"])]
    busy = Covered(*(np.append(nodes[edge], late[edge]) for edge in ("start", "end")))
    on_main, own_nodes = middles(operators[is_main]), nodes[nodes["thread"] == main]
    outside = np.sort(on_main[~Covered(own_nodes["start"], own_nodes["end"]).holds(on_main)])
    begins = np.diff(np.searchsorted(outside, busy.starts), prepend=-1) > 0
    return Covered(busy.starts[begins], busy.ends[np.roll(begins, -1)])
