"""The private names by which remedies get between a program and its modules."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from truelap.backends.pytorch import loaded

# A module that has this attribute calls it in place of its hooks and `forward`. PyTorch leaves it
# out of copies and pickles, so a copy of a model never runs the original's weights.
ROUTE = "_compiled_call_impl"


def plain_call(module: Any) -> Callable[..., Any]:
    """What calling a module does if it has no route."""
    call: Callable[..., Any] = module._call_impl
    return call


def only_passes_on(module: Any) -> bool:
    """Whether a module is a wrapper, as DDP is, that has to stay outside the remedies."""
    return isinstance(module, loaded().nn.parallel.DistributedDataParallel)


def is_redirected(module: Any) -> bool:
    """Whether Lightning is using this call to run `training_step` inside DDP."""
    forward = vars(module).get("forward")
    return forward is not None and "_ForwardRedirection" in getattr(forward, "__qualname__", "")


@contextmanager
def stand_ins_for_weights(models: Iterable[Any]) -> Iterator[list[tuple[Any, Any]]]:
    """Give models new parameters on the same memory. Yields each weight with its stand-in.

    A stand-in has no hooks, and no autograd node that an earlier step tied to another stream.
    """
    pairs: dict[int, tuple[Any, Any]] = {}
    with ExitStack() as undo:
        for held in (layer._parameters for layer in loaded().nn.ModuleList(models).modules()):
            for name, weight in held.items():
                if weight is not None and weight.requires_grad:
                    if id(weight) not in pairs:
                        pairs[id(weight)] = weight, loaded().nn.Parameter(weight.detach())
                        vars(pairs[id(weight)][1]).update(vars(weight))
                    undo.callback(held.__setitem__, name, weight)
                    held[name] = pairs[id(weight)][1]
        yield list(pairs.values())


def have_weights_checked_again(layer: Any) -> None:
    """Compiled code checks a layer's weights only if their dict changes, which `.data =` omits."""
    held = dict(layer._parameters)
    layer._parameters.clear()
    layer._parameters.update(held)


def copies_of(tensors: Sequence[Any]) -> Sequence[Any]:
    """Copies of floating-point tensors, in far fewer launches than one for each."""
    copies: Sequence[Any] = loaded()._foreach_mul(tensors, 1)
    return copies


def step_hooks(before: Callable[..., None], after: Callable[..., None]) -> Callable[[], None]:
    """Call these around every optimizer's step. The result removes them."""
    hooks = sys.modules["torch.optim.optimizer"]
    first = hooks.register_optimizer_step_pre_hook(before)
    second = hooks.register_optimizer_step_post_hook(after)

    def remove() -> None:
        first.remove()
        second.remove()

    return remove


def unscale_and_check(gradients: list[Any], scale: float) -> bool:
    """Divide gradients by `scale` in place, and say whether all are finite. Waits for the GPU."""
    torch, overflows = loaded(), []
    for device, dtype in {(each.device, each.dtype) for each in gradients}:
        own = [each for each in gradients if (each.device, each.dtype) == (device, dtype)]
        overflows.append(torch.zeros(1, device=device))
        inverse = torch.full((1,), 1 / scale, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(own, overflows[-1], inverse)
    return not any(map(bool, overflows))


def forget_compiler_threads() -> None:
    """In a fork, where Inductor would wait for ever for the threads of its parent's pool."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.AsyncCompile.pool.cache_clear()


def compile_in_this_process() -> None:
    """For a run that finds all in Inductor's cache. Its workers would start among timed steps."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if config := sys.modules.get("torch._inductor.config"):
        config.compile_threads = 1  # type: ignore[attr-defined]


def compile_options(mode: str | None) -> dict[str, Any]:
    """The options that one of torch.compile's modes stands for."""
    import torch._inductor

    return dict(torch._inductor.list_mode_options(mode or "default"))


@contextmanager
def noting_operators(names: set[str]) -> Iterator[None]:
    """Add the names of the operators that run in the block, unless a profiler is running."""
    autograd = loaded().autograd
    if autograd._profiler_enabled():
        yield
        return
    with autograd.profiler.profile(use_kineto=True) as profile:
        yield
    names.update(event.name() for event in profile.kineto_results.events())


# For pasting: an expression that applies `{change}` to each tensor in `output`.
MAP_TENSORS = "torch.utils._pytree.tree_map_only(torch.Tensor, {change}, output)"
