"""When each PyTorch operator begins and ends, on the host's clock.

PyTorch's older profiler records this without Kineto, which would take CUPTI over for good and
leave every later launch slower.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from truelap.core.errors import Unavailable
from truelap.trace.cells import is_operators_name
from truelap.trace.model import OperatorCall

_ANCHOR = "truelap's clock"
_ANCHORS = 12  # ranges at each end that tie the two clocks together; the shortest counts


@contextmanager
def recording_operators(calls: list[OperatorCall]) -> Iterator[None]:
    """Add to `calls` the operators that this thread and its backward passes run in the block."""
    torch = sys.modules["torch"]
    if torch._C._autograd._profiler_enabled():
        raise Unavailable("another profiler is recording them")
    if not hasattr(torch.autograd, "_enable_profiler_legacy"):
        raise Unavailable("this PyTorch has no profiler that leaves CUPTI alone")
    api = torch._C._profiler
    only_shapes = True, False, False, False, False
    config = api.ProfilerConfig(api.ProfilerState.CPU, *only_shapes, api._ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    moments = _anchors(api)
    try:
        yield
    finally:
        moments += _anchors(api)
        calls += _parsed(torch.autograd._disable_profiler_legacy(), moments)


def _anchors(api: Any) -> list[float]:
    moments = []
    for _ in range(_ANCHORS):
        with api._RecordFunctionFast(_ANCHOR):
            moments.append(time.perf_counter())
    return moments


def _parsed(threads: list[list[Any]], moments: list[float]) -> list[OperatorCall]:
    since = next(event for events in threads for event in events).cpu_elapsed_us
    ranges: list[list[Any]] = []  # each one's name, start, end and shapes
    open_ranges: dict[int, list[Any]] = {}
    shared: dict[object, Any] = {}  # so that equal names and shapes are kept once
    while threads:
        for event in threads.pop():
            if (kind := event.kind()) == "push":
                name = event.name()
                shapes = tuple(tuple(shape) for shape in event.shapes() if shape)
                own = [shared.setdefault(name, name), since(event), None]
                open_ranges[event.handle()] = own
                own.append(shared.setdefault(shapes, shapes))
                ranges.append(own)
            elif kind == "pop" and event.handle() in open_ranges:
                open_ranges.pop(event.handle())[2] = since(event)
    anchors = [
        (end - start, (start + end) / 2) for name, start, end, _ in ranges if name == _ANCHOR
    ]
    paired = list(zip(anchors, moments, strict=True))
    ((_, first), began), ((_, last), ended) = min(paired[:_ANCHORS]), min(paired[_ANCHORS:])
    pace = (ended - began) / (last - first)
    return [
        OperatorCall(name, began + pace * (start - first), began + pace * (end - first), shapes)
        for name, start, end, shapes in ranges
        if end is not None and is_operators_name(name)
    ]


@cache
def is_composite(operator: str) -> bool:
    """Whether an operator, as `aten::linear`, only calls others."""
    internals = sys.modules["torch"]._C
    by_overload = {}
    for schema in internals._jit_get_schemas_for_operator(operator):
        name = ".".join(filter(None, (schema.name, schema.overload_name)))
        with suppress(RuntimeError):  # TorchScript has overloads that the dispatcher lacks
            found = internals._dispatch_has_kernel_for_dispatch_key(
                name, "CompositeImplicitAutograd"
            )
            by_overload[schema.overload_name] = found
    return bool(by_overload.get("", any(by_overload.values())))
