"""Checks of the arguments that users pass, made before anything is measured."""

import inspect
import math
from functools import partial
from numbers import Integral, Real

from truelap.core.estimate import CLOCKS
from truelap.core.lambdas import UNTITLED, title_of

_AWAIT, _EXHAUST = "asyncio.run(f())", "list(f())"
_LARGEST_COUNT = 1024  # threads, calls or processes; a larger number is taken for a typo


def require_plain_callable(fn: object, role: str, remedy: str = "") -> None:
    if not callable(fn):
        raise TypeError(
            f"{role} must be callable, not {type(fn).__name__}: pass the function itself, "
            "not what it returns"
        )
    while isinstance(fn, partial):
        fn = fn.func
    for function in (fn, type(fn).__call__):
        if inspect.iscoroutinefunction(function):
            raise TypeError(_never_runs(f"{role} is a coroutine function", _AWAIT, remedy))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(_never_runs(f"{role} is a generator function", _EXHAUST, remedy))


def reject_unstarted(result: object) -> None:
    """Raise if a call returned a coroutine or a generator, whose code has not run yet."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(_never_runs("the call returns a coroutine", _AWAIT))
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(_never_runs("the call returns a generator", _EXHAUST))


def _never_runs(what: str, wrapper: str, remedy: str = "") -> str:
    remedy = remedy or f"time something like `{wrapper}` instead"
    return f"{what}, so calling it runs none of its code: {remedy}"


def name_of(fn: object) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    name = str(getattr(fn, "__name__", type(fn).__name__))
    return title_of(fn) if name == UNTITLED else name


def require_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")


def require_amount(option: str, value: object, unit: str, positive: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number of {unit}, not {value!r}")
    if not 0 <= float(value) < math.inf or (positive and value == 0):
        least = "more than zero" if positive else "zero or more"
        raise ValueError(f"{option} must be a finite number of {unit}, {least}, not {value}")


def require_count(option: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{option} must be a whole number, not {value!r}")
    if not 1 <= int(value) <= _LARGEST_COUNT:
        raise ValueError(f"{option} must be from 1 to {_LARGEST_COUNT}, not {value}")


def require_share(option: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number such as 0.01, not {value!r}")
    if not 0 <= float(value) < 1:
        raise ValueError(f"{option} must be a share from 0 to 1, such as 0.01 for 1%, not {value}")


def require_clock(clock: object) -> None:
    if clock is not None and clock not in CLOCKS:
        raise ValueError(f"clock must be one of {', '.join(CLOCKS)}, not {clock!r}")
