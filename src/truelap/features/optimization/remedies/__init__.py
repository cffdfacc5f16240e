"""The catalogue of remedies. A plan or a user can name only these."""

from collections.abc import Iterable
from difflib import get_close_matches

from truelap.features.optimization.remedies import (
    attention,
    autocast,
    channels_last,
    compiling,
    copy_stream,
    cuda_graphs,
    cudnn_search,
    debug_off,
    fused_optimizer,
    inference_mode,
    loader_settings,
    static_cache,
    tf32,
    thread_count,
)
from truelap.features.optimization.remedy import Remedy

# In the order in which they wrap a model, from the inside out. So a model's graph does not hold
# the float32 form of its results, which can be large and go unused.
_FILES = (
    *(debug_off, loader_settings, copy_stream, tf32, cudnn_search, attention, thread_count),
    *(static_cache, compiling, inference_mode, cuda_graphs),
    *(autocast, channels_last, fused_optimizer),
)
CATALOGUE: dict[str, Remedy] = {each.name: each for file in _FILES for each in file.REMEDIES}


def named(names: Iterable[str]) -> list[Remedy]:
    """The remedies with these names, in the catalogue's order."""
    wanted = list(names)
    for name in wanted:
        if not isinstance(name, str) or name not in CATALOGUE:
            near = get_close_matches(str(name), CATALOGUE, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(CATALOGUE)}"
            raise ValueError(f"there is no remedy named {name!r}; {hint}")
    found = [remedy for name, remedy in CATALOGUE.items() if name in wanted]
    for place, one in enumerate(found):
        if other := next((each for each in found[:place] if each.slots & one.slots), None):
            raise ValueError(f"the remedies {other.name!r} and {one.name!r} exclude each other")
    return found
