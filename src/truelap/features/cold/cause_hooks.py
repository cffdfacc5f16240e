"""Noting when Python imports, compiles or tunes. For a throwaway process: nothing is undone."""

import os
import time
from functools import partial
from typing import Any

from truelap.backends import cupy, jax
from truelap.backends.pytorch import hookpoints
from truelap.features.cold.caches import INDUCTOR, triton_cache
from truelap.features.cold.cause_names import COMPILING, CONTEXT, IMPORTS, TRITON_TUNING
from truelap.features.cold.messages import CauseSpan
from truelap.introspect import patching
from truelap.introspect.patching import Function, Patches

_CAUSES = {
    **dict.fromkeys((*hookpoints.COMPILERS, *cupy.COMPILERS), COMPILING),
    **dict.fromkeys(hookpoints.TUNERS, TRITON_TUNING),
    **dict.fromkeys(jax.STARTERS, CONTEXT),
}
_IMPORTER = "_frozen_importlib:_find_and_load"  # Python calls it for each module not yet loaded


def note_spans() -> list[CauseSpan]:
    """Install the hooks, and return the list to which they add their spans."""
    spans, seen = list[CauseSpan](), set[str]()

    def hooking_imports(load: Function) -> Function:
        timed = _recording(IMPORTS, spans, load)

        def load_and_hook(name: str, *rest: Any) -> Any:
            spec = getattr(module := timed(name, *rest), "__spec__", None)
            # A circular import returns while the module is still half empty.
            if name not in seen and not getattr(spec, "_initializing", False):
                seen.add(name)
                _hook_module(name, spans)
            return module

        return load_and_hook

    Patches().wrap(_IMPORTER, hooking_imports)
    return spans


def _hook_module(module: str, spans: list[CauseSpan]) -> None:
    for path in (path for path in _CAUSES if path.startswith(f"{module}:")):
        Patches().wrap(path, partial(_recording, _CAUSES[path], spans))
    for path in hookpoints.FIXED_CACHE_FOLDERS:
        if path.startswith(f"{module}:") and (target := patching.find(path)):
            usual = getattr(*target)
            inside = usual[usual.rfind(hookpoints.FIXED_CACHE_ROOT) :]
            Patches().attribute(*target, os.path.join(os.environ[INDUCTOR], inside))
    if hookpoints.TRITON_CACHE.startswith(f"{module}:"):
        Patches().wrap(hookpoints.TRITON_CACHE, lambda _: lambda: triton_cache(os.environ))
    if module == "jax":
        now = time.monotonic
        jax.report_compiling(lambda took: spans.append(CauseSpan(now() - took, now(), COMPILING)))


def _recording(cause: str, spans: list[CauseSpan], function: Function) -> Function:
    def recorded(*args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        try:
            return function(*args, **kwargs)
        finally:
            spans.append(CauseSpan(began, time.monotonic(), cause))

    return recorded
