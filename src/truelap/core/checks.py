"""Refusing callables that would give a meaningless time, and naming the rest."""

import inspect
from functools import partial

_AWAIT, _EXHAUST = "asyncio.run(f())", "list(f())"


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
            raise TypeError(_unstarted(f"{role} is a coroutine function", _AWAIT, remedy))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(_unstarted(f"{role} is a generator function", _EXHAUST, remedy))


def reject_unstarted(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(_unstarted("the call returns a coroutine", _AWAIT))
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError(_unstarted("the call returns a generator", _EXHAUST))


def _unstarted(what: str, wrapper: str, remedy: str = "") -> str:
    remedy = remedy or f"time something like `{wrapper}` instead"
    return f"{what}, so calling it runs none of its code: {remedy}"


def name_of(fn: object) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))
