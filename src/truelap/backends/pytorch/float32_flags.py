"""Reading and setting all of PyTorch's flags for the precision of float32 arithmetic at once.

PyTorch 2.9 added a tree of `fp32_precision` flags beside the two old ones. Each old setter writes
to both styles, the new setters do not, and the old getters raise while the two disagree.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from truelap.backends.pytorch import loaded

_Flag = tuple[str, str]  # a backend and an operator
_BACKENDS, _OPERATORS = ("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn")
_ROOT, _ALL_OF_CUDA = ("generic", "all"), ("cuda", "all")
_TREE = (_ROOT, *((backend, op) for backend in _BACKENDS for op in _OPERATORS))  # parents first
_INHERIT, _FULL, _TF32 = "none", "ieee", "tf32"
# cuDNN's flags start as "TF32 unless a parent says otherwise" in recent releases. No setter takes
# that value, so a flag that has it is never written.
_UNTOUCHED = "untouched"


@dataclass(frozen=True)
class Float32Flags:
    matmul: str  # as `set_float32_matmul_precision` takes it
    cudnn: bool | None  # `cudnn.allow_tf32`; None if the program has made its getter raise
    tree: Mapping[_Flag, str]  # each new flag's own value, not the one that it inherits


def allows_tf32(in_cudnn: bool) -> bool:
    if _has_tree():
        return _get(("cuda", "conv" if in_cudnn else "matmul")) == _TF32
    backends = loaded().backends
    return bool((backends.cudnn if in_cudnn else backends.cuda.matmul).allow_tf32)


def read() -> Float32Flags:
    """The flags as they are. Reading has to change some of them for a moment."""
    torch, cudnn, tree = loaded(), None, dict[_Flag, str]()
    with suppress(RuntimeError):
        cudnn = torch.backends.cudnn.allow_tf32
    try:
        # A getter gives the parent's value for a flag that has none, so clear the parents in turn.
        for flag in _TREE if _has_tree() else ():
            tree[flag] = _UNTOUCHED if _is_untouched(flag) else _get(flag)
            if flag[1] in ("all", "matmul"):  # the old getter answers once no matmul flag is set
                _set({flag: _INHERIT})
        return Float32Flags(torch.get_float32_matmul_precision(), cudnn, tree)
    finally:
        _set(tree)


def apply(flags: Float32Flags) -> None:
    torch = loaded()
    torch.set_float32_matmul_precision(flags.matmul)
    if flags.cudnn is not None and _UNTOUCHED not in flags.tree.values():
        torch._C._set_cudnn_allow_tf32(flags.cudnn)
    _set(flags.tree)


@contextmanager
def at_full_precision() -> Iterator[None]:
    before = read()
    tree = {flag: own if own == _UNTOUCHED else _FULL for flag, own in before.tree.items()}
    old_cudnn_flag: Any = vars(type(loaded().backends.cudnn))["allow_tf32"]
    getter = old_cudnn_flag.getter
    try:
        apply(Float32Flags("highest", None if before.cudnn is None else False, tree))
        if _UNTOUCHED in tree.values():  # the old flag could not be set, so answer in its place
            old_cudnn_flag.getter = lambda: allows_tf32(in_cudnn=True)
        yield
    finally:
        old_cudnn_flag.getter = getter
        apply(before)


def _is_untouched(flag: _Flag) -> bool:
    """Whether a flag says TF32 and yet yields to its parent. Its parents must have no value."""
    if flag[0] != "cuda" or flag == _ALL_OF_CUDA or _get(flag) != _TF32:
        return False
    _set({_ALL_OF_CUDA: _FULL})
    yields = _get(flag) == _FULL
    _set({_ALL_OF_CUDA: _INHERIT})
    return yields


def _has_tree() -> bool:
    return hasattr(loaded()._C, "_get_fp32_precision_getter")


def _get(flag: _Flag) -> str:
    return str(loaded()._C._get_fp32_precision_getter(*flag))


def _set(values: Mapping[_Flag, str]) -> None:
    for flag, value in values.items():
        if value != _UNTOUCHED:
            loaded()._C._set_fp32_precision_setter(*flag, value)
