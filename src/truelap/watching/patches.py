"""Replacing functions for a while."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from typing import Any

from truelap.backends import hookpoints

Function = Callable[..., Any]
_INHERITED = object()


class Patches(ExitStack):
    """`close` puts back what is still ours. A replacement that others kept must stay harmless."""

    def wrap(self, path: str, make: Callable[[Function], Function]) -> bool:
        """False if there is nothing at `path`."""
        if point := hookpoints.find(path):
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

    def item(self, holder: Any, key: object, replacement: object) -> None:
        original = holder[key]

        def restore() -> None:
            try:
                if holder[key] is replacement:
                    holder[key] = original
            except LookupError:  # the program has removed it
                pass

        holder[key] = replacement
        self.callback(restore)
