"""Results that come back before their work is done: futures, collectives, and JAX's arrays."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any

from truelap.backends import jax, pytorch
from truelap.introspect.objects import CONTAINERS, PLAIN, is_instance, nothing_else, parts

_MOST_PARTS = 5000  # objects searched in one result, so that a huge result costs little
_MOST_FIELDS = 100  # items; a longer container that starts with a plain value is taken for data


def is_lazy(value: object) -> bool:
    return any(True for _ in _lazy_parts(value))


def waits_for(value: object) -> Iterator[Callable[[], object]]:
    """Yield a function that waits for each unfinished part of `value`.

    The search is lazy, so whatever follows the last wait adds nothing to the measured time.
    """
    for part in _lazy_parts(value):
        if isinstance(part, Future):
            yield part.result
            yield from waits_for(part.result())
        elif pytorch.is_collective(part):
            yield from () if part.is_completed() else (part.wait,)
        elif jax.is_pending(part):
            yield part.block_until_ready


def _lazy_parts(value: object) -> Iterator[Any]:
    """Find futures, collectives and JAX arrays.

    JAX's own tree search would skip plain objects, and fails on cycles and on keys of mixed types.
    """
    opens = is_instance if jax.platform() else nothing_else
    queue, seen = deque([(value, False)]), set[int]()
    while queue and len(seen) < _MOST_PARTS:
        part, in_object = queue.popleft()
        kind = type(part)
        if kind in PLAIN or id(part) in seen:
            continue
        seen.add(id(part))
        if issubclass(kind, Future):
            # A future in an object's attributes may belong to a service, and never finish.
            if not in_object:
                yield part
        elif jax.is_array(part) or (not in_object and pytorch.is_collective(part)):
            yield part
        elif len(queue) <= _MOST_PARTS:
            inner = (item for _, item in parts(part, opens))
            items = list(islice(inner, _MOST_FIELDS))
            if items and type(items[0]) not in PLAIN:
                items += islice(inner, _MOST_PARTS)
            in_object = in_object or not issubclass(kind, CONTAINERS)
            queue.extend((item, in_object) for item in items)
