"""A key-value cache of fixed size for transformers' `generate`, which then compiles on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from truelap.features.optimization.remedy import Remedy, Spelling
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches

GENERATION = "transformers.generation.utils"
GENERATE = f"{GENERATION}:GenerationMixin.generate"
# With one of these the caller has chosen a cache, or will get the cache back and may keep it.
_OWN_CHOICE = (
    *("past_key_values", "cache", "cache_implementation", "generation_config", "assistant_model"),
    *("prompt_lookup_num_tokens", "return_dict_in_generate"),
)


def _with_static_cache(generate: Function) -> Function:
    def hook(model: Any, *args: Any, **options: Any) -> Any:
        chosen = (options.get(n, getattr(model.generation_config, n, None)) for n in _OWN_CHOICE)
        is_free = len(args) < 2 and all(each is None or each is False for each in chosen)
        if is_free and options.get("use_cache") is not False:
            options["cache_implementation"] = "static"
        return generate(model, *args, **options)

    return hook


@contextmanager
def _static() -> Iterator[None]:
    with Patches() as patches:
        wrap = partial(patches.wrap, GENERATE, _with_static_cache)
        patches.callback(when_imported(GENERATION, wrap))
        yield


def _lines(spelling: Spelling) -> list[str]:
    return [f'{name}.generation_config.cache_implementation = "static"' for name in spelling.models]


REMEDIES = [
    Remedy(
        "static-cache",
        lambda survey: {"transformers' generate is not called": not survey.generates},
        _lines,
        lambda: _static,
        compiles=30.0,
        mends=("shape-search",),
    )
]
