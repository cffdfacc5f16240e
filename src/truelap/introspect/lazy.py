"""Results that come back before their work is done: futures, collectives, and JAX's arrays."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import islice
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from truelap.backends import jax, pytorch

_MOST_PARTS = 5000
_MOST_FIELDS = 100  # anything longer that starts with a plain value is data, not a record
_PLAIN = (int, float, bool, str, bytes, type(None))


def is_lazy(value: object) -> bool:
    return any(True for _ in _lazy_parts(value))


def waits_for(value: object) -> Iterator[Callable[[], object]]:
    """A way to wait for each thing that `value` still lacks.

    The search goes on only when the last wait is over, so most of it costs no clock anything.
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
    """JAX's own search would skip plain objects, and breaks on cycles and on mixed keys."""
    with_jax = jax.platform() is not None
    queue, seen = deque([(value, False)]), set[int]()
    while queue and len(seen) < _MOST_PARTS:
        part, in_object = queue.popleft()
        kind = type(part)
        if kind in _PLAIN or id(part) in seen:
            continue
        seen.add(id(part))
        if issubclass(kind, Future):
            # One that an object keeps may belong to a service, and never finish.
            if not in_object:
                yield part
        elif jax.is_array(part) or (not in_object and pytorch.is_collective(part)):
            yield part
        elif len(queue) > _MOST_PARTS:
            continue
        elif issubclass(kind, (dict, list, tuple, set, deque)):
            queue.extend((item, in_object) for item in _items(part))
        elif with_jax and not issubclass(kind, (type, ModuleType, FunctionType)):
            queue.extend((item, True) for item in _attributes(part))


def _items(container: Any) -> list[object]:
    items = container.values() if isinstance(container, dict) else container
    numbers = len(container) > _MOST_FIELDS and type(next(iter(items))) in _PLAIN
    return list(islice(items, _MOST_FIELDS if numbers else _MOST_PARTS))


def _attributes(holder: object) -> list[object]:
    slots = (name for name, v in vars(type(holder)).items() if isinstance(v, MemberDescriptorType))
    return [*_items(getattr(holder, "__dict__", {})), *(getattr(holder, s, None) for s in slots)]
