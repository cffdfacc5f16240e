"""The tensors that collect gradients, and the state that optimizers keep about them."""

from collections.abc import Iterable, Iterator
from typing import Any

from truelap.backends.pytorch import is_tensor, loaded


def collects_gradient(value: object) -> bool:
    tensor: Any = value
    return is_tensor(tensor) and tensor.requires_grad and tensor.is_leaf


def is_in_graph(value: object) -> bool:
    """Whether a value is a tensor that autograd has computed from others."""
    return is_tensor(value) and getattr(value, "grad_fn", None) is not None


def is_parameter(value: object) -> bool:
    return is_tensor(value) and isinstance(value, loaded().nn.Parameter)


def leaves_behind(tensor: Any) -> list[Any]:
    """The tensors in which a backward pass from `tensor` would leave gradients."""
    return [node.variable for node in _graph(tensor) if hasattr(node, "variable")]


def has_custom_backward(tensor: Any) -> bool:
    """Whether a backward pass from `tensor` would run a `torch.autograd.Function`."""
    custom = loaded().autograd.function.BackwardCFunction
    return is_in_graph(tensor) and any(isinstance(node, custom) for node in _graph(tensor))


def _graph(tensor: Any) -> Iterator[Any]:
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def optimizer_state(optimizer: Any, parameters: Iterable[Any] | None = None) -> list[Any]:
    """The tensors, such as moments, that an optimizer has for these parameters, or for all."""
    own = (optimizer.state[p] for p in (optimizer.state if parameters is None else parameters))
    return [part for state in own for part in state.values() if is_tensor(part)]


def is_scheduler_or_scaler(value: object) -> bool:
    torch = loaded()
    kinds = (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler) if torch else ()
    return isinstance(value, kinds)


def with_chained(scheduler: Any) -> list[Any]:
    """A scheduler, and those that it runs in turn."""
    return [scheduler, *getattr(scheduler, "_schedulers", ())]


def may_be_captured(tensors: list[Any]) -> bool:
    """Whether these tensors are on a GPU while the program has a CUDA graph."""
    segments = loaded().cuda.memory_snapshot() if any(t.is_cuda for t in tensors) else ()
    return any(any(segment.get("segment_pool_id", ())) for segment in segments)
