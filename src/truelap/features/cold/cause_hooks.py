"""Noting when Python imports, compiles or tunes. For a throwaway process: nothing is undone."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from functools import reduce, wraps
from typing import Any

from truelap.backends import cupy, jax
from truelap.backends.pytorch import hookpoints
from truelap.features.cold.caches import INDUCTOR
from truelap.features.cold.messages import Span
from truelap.features.cold.result import COMPILING, CONTEXT, IMPORTS, TRITON_TUNING

_FUNCTIONS: dict[str, Mapping[str, tuple[str, ...]]] = {
    COMPILING: {**hookpoints.COMPILERS, **cupy.COMPILERS},
    TRITON_TUNING: hookpoints.TUNERS,
    CONTEXT: jax.STARTERS,
}


def note_spans() -> list[Span]:
    """Returns the list that they go into."""
    spans: list[Span] = []
    machinery: Any = sys.modules["_frozen_importlib"]
    # The interpreter calls this for each module that it has not loaded yet.
    load, seen = _noted(machinery._find_and_load, IMPORTS, spans), set()

    def load_and_watch(name: str, *rest: Any) -> Any:
        module = load(name, *rest)
        # A circular import returns while the module is still half empty.
        if name not in seen and not getattr(getattr(module, "__spec__", None), "_initializing", 0):
            seen.add(name)
            _watch(name, module, spans)
        return module

    machinery._find_and_load = load_and_watch
    return spans


def _watch(name: str, module: Any, spans: list[Span]) -> None:
    for cause, functions in _FUNCTIONS.items():
        for path in functions.get(name, ()):
            *outer, last = path.split(".")
            holder = reduce(lambda inner, part: getattr(inner, part, None), outer, module)
            if function := getattr(holder, last, None):
                setattr(holder, last, _noted(function, cause, spans))
    for folder in hookpoints.FIXED_CACHE_FOLDERS.get(name, ()):
        if usual := getattr(module, folder, None):
            inside = usual[usual.rfind(hookpoints.FIXED_CACHE_ROOT) :]
            setattr(module, folder, os.path.join(os.environ[INDUCTOR], inside))
    if name == "jax":
        now = time.monotonic
        jax.report_compiling(lambda seconds: spans.append(Span(now() - seconds, now(), COMPILING)))


def _noted(function: Callable[..., Any], cause: str, spans: list[Span]) -> Callable[..., Any]:
    @wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        try:
            return function(*args, **kwargs)
        finally:
            spans.append(Span(began, time.monotonic(), cause))

    return noted
