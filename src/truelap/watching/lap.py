"""`lap`: a named region of a running program."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from truelap.introspect.imports import when_imported

_P = ParamSpec("_P")
_R = TypeVar("_R")

recorder: Any = None  # the `Recorder` of the running watch, if there is one
_compiling: Callable[[], bool] = bool  # returns False, until PyTorch is imported and can be asked


class lap:
    """A region that `watch` and `truelap run` time by name. It never waits for the GPU.

    Use it as `with lap("decode"):` or as a decorator. When nothing watches, it does nothing.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a lap needs a name, as in `with truelap.lap("decode"):`')
        self.name = name
        self._open: list[Any] = []

    def __enter__(self) -> None:
        if not _compiling() and recorder is not None:
            self._open.append((recorder, recorder.begin_lap(self.name)))

    def __exit__(self, *_: object) -> None:
        if not _compiling() and self._open:
            owner, begun = self._open.pop()
            if begun:
                owner.end_lap(*begun)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        from truelap.core.checks import require_plain_callable

        inside = f"put `with truelap.lap({self.name!r}):` inside it"
        require_plain_callable(function, "what a lap decorates", inside)
        name = self.name

        @wraps(function)
        def in_lap(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with lap(name):
                return function(*args, **kwargs)

        return in_lap


def _hide_from_dynamo() -> None:
    """Hide laps from torch.compile, where they would break the graph."""
    from truelap.backends.pytorch.hookpoints import never_compile

    global _compiling
    _compiling = sys.modules["torch"].compiler.is_dynamo_compiling
    for method in (lap.__init__, lap.__enter__, lap.__exit__):
        never_compile(method, nor_its_callees=True)


when_imported("torch", _hide_from_dynamo)
