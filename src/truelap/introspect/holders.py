"""Finding the variable that holds a program's growing memory, and the line that adds to it."""

import inspect
import linecache
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from truelap.backends import pytorch
from truelap.backends.arrays import framework_of
from truelap.core.log import tolerating
from truelap.introspect import objects
from truelap.introspect.control_flow import frames_from
from truelap.introspect.source_lines import LIBRARY, USER, describe, owner_of

_DEEPEST = 4  # levels below a variable, as in self.metric.state["preds"]
_MOST_OBJECTS = 20_000  # that one census looks at, to keep it quick
_FIRST_ITEMS = 16  # of a container; what holds many is a collection, and not a set of holders
_MOST_NODES = 200_000  # of an autograd graph that are counted
_MOST_OF_THE_GROWTH = 0.4  # a container must hold this share of the growth to be blamed
_ADDS_TO = r"\b{0}\b(\[.*\])?\s*(\+=|=[^=].*\b{0}\b|\.(append|extend|add|update|setdefault)\()"
_SETS_ITEM = r"|\b{0}\[.*\]\s*=[^=]"

Variables = Iterable[tuple[str, object]]


class Holding(NamedTuple):
    parts: int  # a container's items, or the nodes of a tensor's graph
    item_bytes: int  # of a container's newest item
    keeps_graph: bool
    is_opaque: bool = False  # whether that item is an object of unknown size, such as an image
    most_bytes: int | None = None  # for a deque with a `maxlen`


class Holder(NamedTuple):
    name: str
    keeps_graph: bool  # whether it holds on to autograd graphs, with all that those have saved
    line: str | None
    most_bytes: int | None


def census(variables: Variables) -> dict[str, Holding]:
    """What each container and each autograd graph that the variables lead to holds just now."""
    found, seen, level = dict[str, Holding](), set[int](), list(variables)
    for _ in range(_DEEPEST):
        inside = []
        for name, value in level:
            if type(value) in objects.PLAIN or id(value) in seen or len(seen) > _MOST_OBJECTS:
                continue
            seen.add(id(value))
            with tolerating("looking into an object"):  # which runs the object's own code
                if holding := _holding(value):
                    found[name] = holding
                inside += [(objects.place_of(name, value, k), part) for k, part in _parts(value)]
        level = inside
    return found


def _parts(value: Any) -> objects.Parts:
    if pytorch.is_module(value):  # a metric keeps its state in attributes
        children = ((objects.Attribute(name), child) for name, child in value.named_children())
        return [*((k, v) for k, v in objects.attributes(value) if k[:1] != "_"), *children]
    most = _FIRST_ITEMS if isinstance(value, objects.CONTAINERS) else None
    return (
        () if framework_of(value) else islice(objects.parts(value, objects.can_hold_arrays), most)
    )


def _holding(value: Any) -> Holding | None:
    if pytorch.is_tensor(value):
        return Holding(_nodes_behind(value), 0, True) if value.grad_fn else None
    if not (isinstance(value, (list, dict, deque)) and value):
        return None
    newest = next(reversed(value.values() if isinstance(value, dict) else value))
    arrays = objects.arrays_in(newest)
    size = len(newest) if isinstance(newest, (bytes, bytearray, str)) else objects.bytes_of(arrays)
    keeps_graph = any(getattr(array, "grad_fn", None) for array in arrays)
    is_opaque = not (size or type(newest) in objects.PLAIN or objects.is_data(newest))
    most = getattr(value, "maxlen", None)
    return Holding(len(value), size, keeps_graph, is_opaque, most and most * size)


def _nodes_behind(tensor: Any) -> int:
    nodes, waiting = {tensor.grad_fn}, [tensor.grad_fn]
    while waiting and len(nodes) < _MOST_NODES:
        earlier = {node for node, _ in waiting.pop().next_functions if node} - nodes
        nodes |= earlier
        waiting += earlier
    return len(nodes)


def that_grew(
    before: Mapping[str, Holding],
    after: Mapping[str, Holding],
    growth: int,
    code: Sequence[CodeType],
) -> Holder | None:
    """The holder that best explains `growth` bytes. `code` is the user's that is running."""
    more = {name: after[name].parts - before[name].parts for name in after if name in before}
    grown = [name for name in more if more[name] > 0]
    # What a graph has saved, or an object holds, cannot be measured, so those come second.
    suspects = (
        [n for n in grown if more[n] * after[n].item_bytes >= _MOST_OF_THE_GROWTH * growth]
        or [name for name in grown if after[name].keeps_graph]
        or [name for name in grown if after[name].is_opaque]
    )
    if not suspects:
        return None
    name = max(suspects, key=lambda name: more[name] * (after[name].item_bytes or 1))
    return Holder(
        name, after[name].keeps_graph, _line_adding_to(name, code), after[name].most_bytes
    )


def _line_adding_to(name: str, code: Sequence[CodeType]) -> str | None:
    """The line that adds to a holder, if the files or else the running code have exactly one."""
    word = re.findall(r"(?:^|\.)(\w+)", name)[-1:] or [re.escape(name)]
    adds = re.compile((_ADDS_TO + _SETS_ITEM).format(*word))
    lines = {
        (file, number)
        for file in {each.co_filename for each in code}
        for number, text in enumerate(linecache.getlines(file), 1)
        if adds.search(text.partition("#")[0])
    }
    if len(lines) > 1:
        lines &= {(each.co_filename, line) for each in code for *_, line in each.co_lines()}
    return describe(*lines.pop()) if len(lines) == 1 else None


def variables_of(innermost: FrameType) -> Iterator[tuple[str, object]]:
    """All of the user's running code, and then the models in a library's, such as a trainer's."""
    frames = list(frames_from(innermost))
    for owner in (USER, LIBRARY):
        for frame in (each for each in frames if owner_of(each.f_code.co_filename) == owner):
            own = frame.f_locals
            found = [*own.items(), *frame.f_globals.items()]
            yield from (pair for pair in found if owner == USER or pytorch.is_module(pair[1]))
            # Before Python 3.13 a function keeps this copy of its variables, and so their tensors.
            is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict
            if is_copy and not frame.f_trace:
                own.clear()
