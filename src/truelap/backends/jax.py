"""Waiting for JAX, whose calls return before their work is done, on the CPU too."""

import sys
from collections.abc import Callable
from functools import cache
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

_DEEPEST = 4
_MOST_LEAVES = 10_000


def _started() -> Any:
    bridge = sys.modules.get("jax._src.xla_bridge")
    started = getattr(bridge, "backends_are_initialized", lambda: "jax" in sys.modules)
    return sys.modules["jax"] if started() else None


def runs_on_cpu() -> bool:
    jax = _started()
    return bool(jax) and jax.default_backend() == "cpu"


def wait_for_arrays(value: object) -> bool:
    """Wait for the JAX arrays in `value`, and say whether it has any."""
    if not (jax := _started()):
        return False
    found = False
    holders = [value]
    # jax.block_until_ready would skip arrays that sit in plain objects.
    for _ in range(_DEEPEST):
        leaves, holders = _leaves(jax, holders), []
        for leaf in islice(leaves, _MOST_LEAVES):
            if isinstance(leaf, jax.Array):
                found = True
                if not leaf.is_deleted():
                    leaf.block_until_ready()
            elif not isinstance(leaf, (type, ModuleType, FunctionType)):
                holders.extend(_attributes(leaf))
        if not holders:
            break
    return found


def _leaves(jax: Any, holders: list[object]) -> list[Any]:
    try:
        return list(jax.tree_util.tree_leaves(holders))
    except (ValueError, TypeError, RecursionError):  # cycles, or keys that JAX cannot sort
        return [item for h in holders for item in (h.values() if isinstance(h, dict) else (h,))]


def _attributes(holder: object) -> list[object]:
    slots = [getattr(holder, name, None) for name in getattr(type(holder), "__slots__", ())]
    return [*getattr(holder, "__dict__", {}).values(), *slots]


def drain_cpu_queue() -> bool:
    """Wait for work on JAX's CPU device that no result leads to, and say whether there was any.

    That device runs computations in order, and a trivial one at once if nothing is ahead of it.
    """
    if not runs_on_cpu():
        return False
    last = _trivial_computation()()
    queued = not last.is_ready()
    last.block_until_ready()
    return queued


@cache
def _trivial_computation() -> Callable[[], Any]:
    jax = sys.modules["jax"]
    zero, increment = jax.device_put(0), jax.jit(lambda x: x + 1)
    increment(zero).block_until_ready()
    return lambda: increment(zero)
