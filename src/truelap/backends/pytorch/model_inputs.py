"""What a model's inputs say about a call, read without waiting for the GPU."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from truelap.backends import pytorch

Arguments = tuple[Sequence[Any], Mapping[str, Any]]  # positional, and by keyword
NO_ARGUMENTS: Arguments = (), {}

_TOKEN_NAMES = ("decoder_input_ids", "input_ids", "inputs_embeds")  # Hugging Face's
_CACHE_NAMES = frozenset(("past_key_values", "cache_params", "kv_cache", "cache"))


class Tokens(NamedTuple):
    sequences: int
    length: int
    has_cache: bool  # whether the call is also given a cache of earlier tokens
    for_decoder: bool = False  # whether an encoder has read the prompt in a call of its own


def first_of(arguments: Arguments) -> Any:
    args, kwargs = arguments
    return args[0] if args else next(iter(kwargs.values()), None)


def shape_of(value: Any) -> tuple[int, ...]:
    """A plain tensor's shape, or else (): reading a symbolic size would specialise it."""
    torch = sys.modules["torch"]
    plain = type(value) is torch.Tensor and not value.is_nested and not torch._C._is_tracing()
    return value.shape if plain else ()


def tokens_in(arguments: Arguments) -> Tokens | None:
    """The token ids that a language model is given: a matrix of integers, by name or by place."""
    args, kwargs = arguments
    named: list[Any] = [kwargs.get(name) for name in _TOKEN_NAMES] if kwargs else []
    for place, value in enumerate((*named, *(args[:2] or [first_of(arguments)]))):
        shape = shape_of(value)
        is_named = place < len(named) and len(shape) >= 2
        if is_named or (len(shape) == 2 and not value.is_floating_point()):
            has_cache = not _CACHE_NAMES.isdisjoint(kwargs)
            return Tokens(shape[0], shape[1], has_cache, is_named and place == 0)
    return None


def bytes_for_a_token(model: object, device: str) -> int | None:
    """The bytes of weights that decoding reads for a token; None unless all are on `device`.

    An embedding table is left out, as only a row of it is read, unless another layer shares it.
    """
    if not pytorch.is_module(model):
        return None
    nn = sys.modules["torch"].nn
    sizes = Counter[int]()
    for layer in (m for m in nn.Module.modules(model) if not isinstance(m, nn.Embedding)):
        for weight in layer.parameters(recurse=False):
            # A quantised tensor of a subclass does not tell its size in memory.
            if str(weight.device) != device or not (span := pytorch.memory(weight)):
                return None
            sizes[span[1]] = span[2]
    return sizes.total() or None
