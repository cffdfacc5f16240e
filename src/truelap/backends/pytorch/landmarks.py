"""PyTorch's own functions by which a trace of Python calls can tell where a step is."""

import inspect
import sys
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from types import CodeType, FrameType
from typing import Any

from truelap.backends.pytorch import is_tensor
from truelap.backends.pytorch.hookpoints import runs_compiled_code


class Landmark(Enum):
    MODULE = auto()
    BACKWARD = auto()
    STEP = auto()  # of an optimizer, which may run a closure
    OPTIMIZER = auto()  # other work on gradients
    DATA = auto()
    COMPILED = auto()
    COLLECTIVE = auto()
    TRANSFORM = auto()  # of torch.func, which allows no hooks on saved tensors


COMPILED_INSIDE = "_orig_mod"  # the name under which torch.compile's wrapper holds a module
_BY_MODULE_AND_NAME = {
    ("torch.nn.modules.module", "_wrapped_call_impl"): Landmark.MODULE,
    ("torch.nn.modules.module", "zero_grad"): Landmark.OPTIMIZER,
    ("torch.autograd.graph", "_engine_run_backward"): Landmark.BACKWARD,
    ("torch.autograd.graph", "disable_saved_tensors_hooks"): Landmark.TRANSFORM,
    ("torch.distributed.c10d_logger", "wrapper"): Landmark.COLLECTIVE,
    ("torch.optim.optimizer", "wrapper"): Landmark.STEP,
    ("torch.optim.optimizer", "zero_grad"): Landmark.OPTIMIZER,
    **{("torch.amp.grad_scaler", n): Landmark.OPTIMIZER for n in ("step", "update", "unscale_")},
    **{
        ("torch.nn.utils.clip_grad", f"clip_grad_{n}_"): Landmark.OPTIMIZER
        for n in ("norm", "value")
    },
    **{("torch.utils.data.dataloader", n): Landmark.DATA for n in ("__iter__", "__next__")},
}


def landmark_of(frame: FrameType) -> Landmark | None:
    code, module = frame.f_code, frame.f_globals.get("__name__")
    if module == "torch._dynamo.eval_frame":
        return Landmark.COMPILED if runs_compiled_code(code) else None
    return _BY_MODULE_AND_NAME.get((str(module), code.co_name))


def is_generated(frame: FrameType) -> bool:
    """Whether a compiler, or a library such as dataclasses, wrote the frame's code."""
    filename, names = frame.f_code.co_filename, frame.f_globals
    from_text = filename == "<string>" and names.get("__name__") != "__main__"
    return from_text or "AsyncCompile" in names or filename.startswith("<eval_with")


def closure_code(closure: Any) -> CodeType | None:
    """The code that runs when an optimizer calls its closure."""
    while isinstance(closure, partial):
        closure = closure.func
    function = closure if inspect.isroutine(closure) else getattr(closure, "__call__", None)  # noqa: B004
    return getattr(function, "__code__", None)


def next_node_number() -> Callable[[], int]:
    """A function for the number that this thread's next autograd node will get."""
    getter: Callable[[], int] = sys.modules["torch"].autograd._get_sequence_nr
    return getter


def backward_outputs(backward: FrameType) -> tuple[Any, ...]:
    return tuple(backward.f_locals.get("t_outputs", ()))


def backward_nodes(backward: FrameType) -> Iterator[tuple[Any, int]]:
    """Each node that the backward pass in this frame can run, with its forward operator's number.

    A node that accumulates a parameter's gradient has none, and takes that of a node that feeds it.
    """
    outputs = backward_outputs(backward)
    waiting = [(o.grad_fn if is_tensor(o) else getattr(o, "node", None), 0) for o in outputs]
    seen = set()
    while waiting:
        node, number = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            number = number if hasattr(node, "variable") else node._sequence_nr()
            waiting += [(earlier, number) for earlier, _ in node.next_functions]
            yield node, number


def unwrapped(module: Any) -> Any:
    """The model inside torch.compile's wrapper, DDP and their like."""
    wrappers = ("OptimizedModule", "DistributedDataParallel", "DataParallel")
    while type(module).__name__ in wrappers:
        module = module._modules.get(COMPILED_INSIDE, module._modules.get("module"))
    return module


def is_weight(tensor: Any) -> bool:
    """Whether a tensor is a parameter, or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, sys.modules["torch"].nn.Parameter)


def is_out_of_memory(error: BaseException | None) -> bool:
    """PyTorch has a class for this on GPUs, but only these words on a CPU."""
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or type(error).__name__ == "OutOfMemoryError"
