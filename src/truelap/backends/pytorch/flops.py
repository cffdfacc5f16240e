"""An operator's FLOPs: by PyTorch's formula, or by one here where that is missing or too high."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from truelap.backends.pytorch.dispatch import Operation
from truelap.core.log import tolerating

# Operators that are likely to do much arithmetic, so that the lack of a formula is worth saying.
_HEAVY = re.compile(r"mm_?$|convolution|attention|rnn|lstm|gru|linalg|fft|cdist|linear|matmul")


def flops_of(operation: Operation) -> int | None:
    """An operator's FLOPs; None if it does arithmetic that cannot be counted."""
    name = operation.name
    is_attention = name.startswith("_scaled_dot_product") and "math" not in name
    formula = _attention if is_attention else _FORMULAS.get(name)
    if not (formula or operation.pytorchs_flops):
        return None if _HEAVY.search(name) or not operation.built_in else 0
    # A formula raises on inputs that it does not know, such as nested tensors.
    with tolerating(f"counting the FLOPs of {name}"):
        if formula:
            return formula(operation.arguments)
        if operation.pytorchs_flops:
            return operation.pytorchs_flops()
    return None


def _attention(given: dict[str, Any]) -> int:
    """Attention's FLOPs. PyTorch's formula rejects grouped queries, and ignores a causal mask."""
    query, key, value = (given[name].shape for name in ("query", "key", "value"))
    scores = prod(query[:-1]) * key[-2]
    backward = "grad_out" in given or "grad_out_" in given
    width = 3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1]
    return int(2 * scores * width // (2 if given.get("is_causal") else 1))


def _convolution_backward(given: dict[str, Any]) -> int:
    """Each gradient costs as much as the forward pass. PyTorch's formula overlooks groups."""
    moving = given["input" if given["transposed"] else "grad_output"].shape
    forward = 2 * moving[0] * prod(moving[2:]) * given["weight"].numel()
    return int(forward * sum(given["output_mask"][:2]))


def _through_weights(rows: Any, weights: list[Any]) -> int:
    """The FLOPs of multiplying `rows` by each matrix among `weights`."""
    return int(2 * prod(rows.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2))


def _fused_layer(given: dict[str, Any]) -> int:
    """The FLOPs of the fused inference paths of MultiheadAttention and TransformerEncoderLayer."""
    tokens = given["src" if "src" in given else "query"]
    weights = [value for name, value in given.items() if "weight" in name]
    return int(_through_weights(tokens, weights) + 4 * tokens.numel() * tokens.shape[-2])


_FORMULAS: dict[str, Callable[[dict[str, Any]], int]] = {
    "_transformer_encoder_layer_fwd": _fused_layer,
    "_native_multi_head_attention": _fused_layer,
    "convolution_backward": _convolution_backward,
    "_cudnn_rnn": lambda given: _through_weights(given["input"], given["weight"]),
    "mkldnn_rnn_layer": lambda g: _through_weights(g["input"], [g["weight0"], g["weight1"]]),
    "addmm_": lambda given: _through_weights(given["mat1"], [given["mat2"]]),
    "_addmm_activation": lambda given: _through_weights(given["mat1"], [given["mat2"]]),
    "mv": lambda given: 2 * given["self"].numel(),
    "addmv": lambda given: 2 * given["mat"].numel(),
    "dot": lambda given: 2 * given["self"].numel(),
}
