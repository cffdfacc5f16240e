"""Replacing functions for a while."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, reduce, update_wrapper
from types import CodeType, FunctionType
from typing import Any

Function = Callable[..., Any]
_INHERITED = object()


def find(path: str) -> tuple[Any, str] | None:
    """The holder and name of `module:outer.name`; None unless the module is loaded and has it."""
    module, _, inside = path.partition(":")
    *outer, name = inside.split(".")
    holder = reduce(lambda part, step: getattr(part, step, None), outer, sys.modules.get(module))
    return (holder, name) if holder is not None and hasattr(holder, name) else None


class Patches(ExitStack):
    """Replacements that `close` undoes, unless the program has since replaced them in turn.

    The program may keep a reference to a replacement, so each must stay harmless after `close`.
    """

    def wrap(self, path: str, make: Callable[[Function], Function]) -> bool:
        """Replace the function at `path` by `make(function)`. False if there is nothing there."""
        if point := find(path):
            original = getattr(*point)
            self.attribute(*point, update_wrapper(make(original), original))
        return bool(point)

    def attribute(self, holder: Any, name: str, replacement: object) -> None:
        original = vars(holder).get(name, _INHERITED)

        def restore() -> None:
            if vars(holder).get(name) is not replacement:
                return
            if original is _INHERITED:
                delattr(holder, name)
            else:
                setattr(holder, name, original)

        setattr(holder, name, replacement)
        self.callback(restore)

    def within(self, function: FunctionType, make: Callable[[Function], Function]) -> None:
        """Wrap a function by swapping its code, so that references to it get the wrapper too."""
        code = function.__code__
        plain = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        plain.__kwdefaults__ = function.__kwdefaults__
        calling, wrapped = _calling_a_constant(len(code.co_freevars)), make(plain)
        constants = tuple(wrapped if c is ... else c for c in calling.co_consts)
        self.callback(setattr, function, "__code__", code)
        function.__code__ = calling.replace(co_consts=constants, co_name=code.co_name)
        if not hasattr(function, "__wrapped__"):
            self.attribute(function, "__wrapped__", plain)  # for inspect.signature

    def item(self, holder: Any, key: object, replacement: object) -> None:
        original = holder[key]

        def restore() -> None:
            with suppress(LookupError):  # the program has removed the item
                if holder[key] is replacement:
                    holder[key] = original

        holder[key] = replacement
        self.callback(restore)


@cache
def _calling_a_constant(cells: int) -> CodeType:
    """Code that calls its constant `...`. It needs as many cells as the function that gets it."""
    names = "".join(f"cell{i}, " for i in range(cells))
    source = f"""
def outer({names}):
    def call(*args, **kwargs):
        target = ...
        return target(*args, **kwargs)
        ({names})
    return call
"""
    exec(compile(source, __file__, "exec"), made := dict[str, Any]())
    code: CodeType = made["outer"](*range(cells)).__code__
    return code
