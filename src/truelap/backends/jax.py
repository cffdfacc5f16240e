"""What truelap asks of JAX, whose calls return before their work is done, on the CPU too."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

STARTERS = ("jax._src.xla_bridge:_init_backend",)  # where JAX initialises its devices


def report_compiling(report: Callable[[float], None]) -> None:
    """From now on, call `report` with the seconds that each stage of JAX's compiling took."""

    def listen(event: str, seconds: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            report(seconds)

    sys.modules["jax"].monitoring.register_event_duration_secs_listener(listen)


def platform() -> str | None:
    """Where JAX computes, such as "cpu" or "gpu", once the program has started it."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    started = getattr(bridge, "backends_are_initialized", lambda: "jax" in sys.modules)
    return str(sys.modules["jax"].default_backend()) if started() else None


def is_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and hasattr(type(value), "is_ready") and isinstance(value, jax.Array)


def is_pending(array: Any) -> bool:
    return not array.is_deleted() and not array.is_ready()


def drain_cpu_queues() -> bool:
    """Wait for all work on JAX's CPU devices, dropped results too, and say whether there was any.

    A device runs computations in order, so a trivial one is pending only if others are ahead of it.
    """
    ends = [compute() for compute in _trivial_computations()] if platform() == "cpu" else []
    pending = [end for end in ends if is_pending(end)]
    for end in pending:
        end.block_until_ready()
    return bool(pending)


@cache
def _trivial_computations() -> list[Callable[[], Any]]:
    jax = sys.modules["jax"]
    increment = jax.jit(lambda x: x + 1)
    zeros = [jax.device_put(0, device) for device in jax.local_devices()]
    jax.block_until_ready([increment(zero) for zero in zeros])
    return [partial(increment, zero) for zero in zeros]
