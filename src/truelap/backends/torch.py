"""What truelap asks of PyTorch, private names included. It never imports or starts it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def _loaded() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "cuda") else None


def _gpu_started() -> Any:
    torch = _loaded()
    return torch if torch and torch.cuda.is_initialized() else None


def current_stream(index: int) -> int | None:
    torch = _gpu_started()
    return int(torch.cuda.current_stream(index).cuda_stream) if torch else None


def on_device(index: int) -> AbstractContextManager[object]:
    torch = _loaded()
    usable = torch and torch.cuda.is_available()
    context: AbstractContextManager[object] = torch.cuda.device(index) if usable else nullcontext()
    return context


def compiled_graphs() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def driver_allocations() -> int:
    if not (torch := _gpu_started()):
        return 0
    stats = map(torch.cuda.memory_stats_as_nested_dict, range(torch.cuda.device_count()))
    return sum(device.get("num_device_alloc", 0) for device in stats)


def other_accelerator() -> str | None:
    """The type of PyTorch's accelerator if it is not NVIDIA's. ROCm calls itself "cuda"."""
    torch = _loaded()
    device = torch.accelerator.current_accelerator() if hasattr(torch, "accelerator") else None
    if device is None or (device.type == "cuda" and not torch.version.hip):
        return None
    return str(device.type)


def accelerator_count() -> int:
    return int(_loaded().accelerator.device_count())


def accelerators_in_use(kind: str) -> list[int]:
    """Indices of the devices on which PyTorch holds memory. Asking starts none."""
    torch = _loaded()
    module = torch.get_device_module(kind)
    if kind == "mps":
        return [0] if module.is_available() and module.current_allocated_memory() else []
    if not getattr(module, "is_initialized", bool)():
        return []
    return [i for i in range(accelerator_count()) if torch.accelerator.memory_reserved(i)]


def synchronize(index: int) -> None:
    _loaded().accelerator.synchronize(index)


def save_random_state() -> Callable[[], None]:
    """Returns the function that puts the state back."""
    if not (torch := _loaded()):
        return lambda: None
    known = (torch.default_generator, *torch.cuda.default_generators)
    states = [(generator, generator.get_state()) for generator in known]

    def restore() -> None:
        for generator, state in states:
            generator.set_state(state)
        # If the call started CUDA, its generators go back to where their seeds put them.
        for generator in torch.cuda.default_generators[len(known) - 1 :]:
            generator.manual_seed(generator.initial_seed())

    return restore


def is_tensor(value: object) -> bool:
    torch = _loaded()
    return bool(torch) and isinstance(value, torch.Tensor)


def version(tensor: Any) -> int | None:
    """How many in-place operations PyTorch has run on a tensor, if it keeps count."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def memory(tensor: Any) -> tuple[str, int, int] | None:
    """The device type, address and length in bytes of the memory that a plain tensor spans."""
    torch = _loaded()
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not plain or tensor.is_nested or not tensor.numel():
        return None
    try:
        address, stored = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except (RuntimeError, NotImplementedError):  # wrappers, such as vmap's, have no storage
        return None
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = min((last + 1) * tensor.element_size(), stored)
    return (tensor.device.type, address, length) if address and length else None
