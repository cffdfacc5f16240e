"""A key-value cache of fixed size for transformers' `generate`.

On a GPU, the model's call for each token is then compiled by transformers, or captured as it is.
"""

import inspect
import threading
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from truelap.features.optimization.graphing.graphed_call import GraphedCall, modes_on
from truelap.features.optimization.remedy import NO_GPU, Remedy, Survey, Target
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches

GENERATION = "transformers.generation.utils"
GENERATE = f"{GENERATION}:GenerationMixin.generate"
_MAKE_CACHE = f"{GENERATION}:GenerationMixin._prepare_static_cache"
_CALL_FOR_TOKENS = "transformers.modeling_utils:PreTrainedModel.get_compiled_call"
# With one of these the caller has chosen a cache, or will get the cache back and may keep it.
_OWN_CHOICE = (
    *("past_key_values", "cache", "cache_implementation", "generation_config", "assistant_model"),
    *("prompt_lookup_num_tokens", "return_dict_in_generate"),
)
_SUPPORTS_IT = "_can_compile_fullgraph"  # a model's own word on whether its cache can be static
_SHORTEST_CACHE = 1024  # tokens; each longer cache costs a new compilation or capture
_KEPT = "_truelap_static_cache"  # the model's attribute, so that both are freed together


@dataclass(slots=True)
class _KeptCache:
    """A model's cache, from one answer to the next, as a graph holds its addresses."""

    in_use: threading.Lock = field(default_factory=threading.Lock)
    made_for: Hashable = None
    length: int = 0
    cache: Any = None
    graphed: GraphedCall | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model starts without one


_current = ContextVar[_KeptCache | None]("the cache of the running generate", default=None)


def _generating(classes: Collection[str] | None, generate: Function) -> Function:
    def hook(model: Any, *args: Any, **options: Any) -> Any:
        is_checked = classes is None or type(model).__name__ in classes
        if not (is_checked and getattr(model, _SUPPORTS_IT, True)):
            return generate(model, *args, **options)
        chosen = (options.get(n, getattr(model.generation_config, n, None)) for n in _OWN_CHOICE)
        is_free = len(args) < 2 and all(each is None or each is False for each in chosen)
        kept = vars(model)[_KEPT] = vars(model).get(_KEPT) or _KeptCache()
        with Patches() as undo:
            is_ours = is_free and options.get("use_cache") is not False
            if is_ours := is_ours and kept.in_use.acquire(blocking=False):
                undo.callback(kept.in_use.release)
                options["cache_implementation"] = "static"
            undo.callback(_current.reset, _current.set(kept if is_ours else None))
            return generate(model, *args, **options)

    return hook


def _reusing(make: Function) -> Function:
    signature = inspect.signature(make)

    def hook(model: Any, *args: Any, **options: Any) -> Any:
        # An encoder's part of a cache has the length of each prompt.
        if not (kept := _current.get()) or model.config.is_encoder_decoder:
            return make(model, *args, **options)
        call = signature.bind(model, *args, **options)
        needed = call.arguments["max_cache_len"]
        made_for = model.device, model.dtype, call.arguments["batch_size"], modes_on(model.device)
        if made_for == kept.made_for and needed <= kept.length:
            kept.cache.reset()
            return kept.cache
        kept.made_for = kept.cache = kept.graphed = None
        roomy = max(_SHORTEST_CACHE, 1 << (needed - 1).bit_length())
        most = getattr(model.config, "max_position_embeddings", None) or roomy
        call.arguments["max_cache_len"] = kept.length = max(needed, min(roomy, most))
        kept.cache, kept.made_for = make(*call.args, **call.kwargs), made_for
        return kept.cache

    return hook


def _capturing(compiled_call: Function) -> Function:
    def hook(model: Any, *args: Any, **options: Any) -> Any:
        if not (kept := _current.get()):
            return compiled_call(model, *args, **options)
        kept.graphed = kept.graphed or GraphedCall(model, Target((model,), model.device))
        return kept.graphed

    return hook


@contextmanager
def _static(captures: bool, classes: Collection[str] | None) -> Iterator[None]:
    with Patches() as patches:
        hooks: dict[str, Function] = {
            GENERATE: partial(_generating, classes),
            _MAKE_CACHE: _reusing,
        }
        for path, make in (hooks | {_CALL_FOR_TOKENS: _capturing} if captures else hooks).items():
            module = path.partition(":")[0]
            patches.callback(when_imported(module, partial(patches.wrap, path, make)))
        yield


def _obstacles(captures: bool, survey: Survey) -> dict[str, bool]:
    return {
        "transformers' generate is not called": not survey.generates,
        NO_GPU: captures and survey.device != "cuda",
    }


def _remedy(name: str, captures: bool) -> Remedy:
    return Remedy(
        name,
        partial(_obstacles, captures),
        setting=lambda classes=None: partial(_static, captures, classes),
        picks_models=True,
        slots=frozenset({"cache"}),
        compiles=0.0 if captures else 15.0,
        mends=("shape-search", "launch-bound"),
    )


REMEDIES = [_remedy("static-cache", captures=False), _remedy("token-graph", captures=True)]
