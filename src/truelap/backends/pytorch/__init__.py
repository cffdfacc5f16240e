"""What truelap asks of PyTorch, private names included. Nothing here imports it or starts CUDA."""

import copy
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

_MOST_MEMORY_EVENTS = 1_000_000  # allocations and frees kept in the history; ample for one call


def loaded() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "cuda") else None


def release() -> tuple[int, ...]:
    """The loaded PyTorch's major and minor version."""
    return tuple(map(int, re.findall(r"\d+", loaded().__version__)[:2]))


def gpu_started() -> Any:
    torch = loaded()
    return torch if torch and torch.cuda.is_initialized() else None


def current_stream(index: int) -> int | None:
    torch = gpu_started()
    return int(torch.cuda.current_stream(index).cuda_stream) if torch else None


def on_device(index: int) -> AbstractContextManager[object]:
    torch = loaded()
    usable = torch and torch.cuda.is_available()
    context: AbstractContextManager[object] = torch.cuda.device(index) if usable else nullcontext()
    return context


@cache
def spare_stream(index: int, number: int) -> Any:
    """One of truelap's streams. They are reused, as cuBLAS keeps a workspace for each stream."""
    return loaded().cuda.Stream(index)


def use_spare_stream(index: int, number: int) -> int | None:
    """Make one of truelap's streams this thread's current one."""
    if not (torch := gpu_started()):
        return None
    stream = spare_stream(index, number)
    with torch.cuda.device(index):  # setting a stream would also make its GPU current
        torch.cuda.set_stream(stream)
    return int(stream.cuda_stream)


def compiled_graphs() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def has_compiled() -> bool:
    """Whether Dynamo has ever begun to compile a function."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def driver_allocations() -> int:
    if not (torch := gpu_started()):
        return 0
    stats = map(torch.cuda.memory_stats_as_nested_dict, range(torch.cuda.device_count()))
    return sum(device.get("num_device_alloc", 0) for device in stats)


def allocator_state(device: str) -> tuple[int, int]:
    """The bytes in tensors on a GPU, and how often the allocator has had to empty its cache."""
    # The public functions flatten all statistics first, which takes five times as long.
    with suppress(RuntimeError):  # an allocator that the program has plugged in keeps none
        if torch := gpu_started():
            stats = torch._C._cuda_memoryStats(int(device.partition(":")[2]))
            return stats["allocated_bytes"]["all"]["current"], stats["num_alloc_retries"]
    return 0, 0


def release_pool() -> None:
    if torch := gpu_started():
        with suppress(RuntimeError):  # after a fault on the GPU
            torch.cuda.empty_cache()


def pool_bytes() -> int:
    torch = gpu_started()
    return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))) if torch else 0


class Allocation(NamedTuple):
    """A block of memory that was taken, or given back if `size` is negative."""

    size: int
    address: int = 0
    time: float = 0.0  # seconds since 1970


@contextmanager
def watching_memory(index: int) -> Iterator[tuple[int, list[Allocation]] | None]:
    """Yield the bytes in use, and a list that gets each change to that number when the block ends.

    The allocator's peak statistic would have to be reset, and the program may be relying on it.
    """
    torch = gpu_started()
    record = torch and getattr(torch.cuda.memory, "_record_memory_history", None)
    # A history that the program is recording must be left alone.
    busy = torch and getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)()
    if not record or busy or torch.cuda.get_allocator_backend() != "native":
        yield None
        return
    changes: list[Allocation] = []
    # Releases that lack this option clear the history whenever recording stops.
    clear = {"clear_history": True} if "clear_history" in signature(record).parameters else {}
    record(enabled="all", context=None, max_entries=_MOST_MEMORY_EVENTS, **clear)
    try:
        yield torch.cuda.memory_allocated(index), changes
        signs = {"alloc": 1, "free_requested": -1}
        history = torch.cuda.memory._snapshot()["device_traces"][index]
        changes += [
            Allocation(sign * event["size"], event["addr"], event.get("time_us", 0) / 1e6)
            for event in history
            if (sign := signs.get(event["action"]))
        ]
    finally:
        record(enabled=None)


def built_for() -> str | None:
    """The type of accelerator that this PyTorch was built for. Asking does not start its driver."""
    torch = loaded()
    # In 2.6 `current_accelerator` starts the driver, and raises if it finds no device.
    if release() >= (2, 7):
        device = torch.accelerator.current_accelerator()
        return None if device is None else str(device.type)
    built = {
        "cuda": torch.backends.cuda.is_built(),
        "xpu": getattr(torch._C, "_has_xpu", False),
        "mps": torch.backends.mps.is_built(),
    }
    return next((kind for kind in built if built[kind]), None)


def usable_accelerator() -> str | None:
    """The type of PyTorch's accelerator, if this machine has one. Asking may start its driver."""
    kind = built_for()
    module = loaded().backends.mps if kind == "mps" else getattr(loaded(), kind or "cpu")
    return kind if module.is_available() else None


def other_accelerator() -> str | None:
    """The type of PyTorch's accelerator if it is not NVIDIA's. ROCm calls itself "cuda"."""
    kind = built_for() if loaded() else None
    return None if kind == "cuda" and not loaded().version.hip else kind


def has_accelerator() -> bool:
    """Whether this PyTorch was built for an accelerator. Asking does not start it."""
    return built_for() is not None


def _accelerator_function(name: str) -> Any:
    """A function of `torch.accelerator`, or where that lacks it, of the device's own module."""
    torch = loaded()
    modules = getattr(torch, "accelerator", None), getattr(torch, built_for() or "cpu")
    return next((getattr(module, name) for module in modules if hasattr(module, name)), None)


def accelerator_count() -> int:
    return int(_accelerator_function("device_count")())


def accelerators_in_use(kind: str) -> list[int]:
    """Indices of the devices on which PyTorch holds memory. Asking starts no device."""
    module = getattr(loaded(), kind)
    if kind == "mps":
        return [0] if usable_accelerator() and module.current_allocated_memory() else []
    if not getattr(module, "is_initialized", bool)():
        return []
    if not (reserved := _accelerator_function("memory_reserved")):
        return [module.current_device()]
    return [index for index in range(accelerator_count()) if reserved(index)]


def synchronize(index: int) -> None:
    if built_for() == "mps":  # there is only one, and its function takes no index
        loaded().mps.synchronize()
    else:
        _accelerator_function("synchronize")(index)


def save_random_state() -> Callable[[], None]:
    """Note the state of PyTorch's generators, and return a function that restores it."""
    if not (torch := loaded()):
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
    torch = loaded()
    return bool(torch) and isinstance(value, torch.Tensor)


def is_module(value: object) -> bool:
    torch = loaded()
    return bool(torch) and isinstance(value, torch.nn.Module)


def is_collective(value: object) -> bool:
    """Whether a value is the handle of a collective that was started with `async_op=True`."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed"), "Work", ()))


def is_optimizer(value: object) -> bool:
    torch = loaded()
    return bool(torch) and isinstance(value, torch.optim.Optimizer)


def copy_module(module: Any, convert: Callable[[Any], Any]) -> Any:
    """A deep copy in which `convert` has replaced each tensor, also those that `to` would miss.

    `convert` must return the same object each time that it is given the same tensor.
    """
    held = [*module.parameters(), *module.buffers()]
    attributes = (value for part in module.modules() for value in vars(part).values())
    loose = filter(is_tensor, attributes)  # neither parameters nor buffers
    made = copy.deepcopy(module, {id(tensor): convert(tensor) for tensor in (*held, *loose)})
    for old, new in zip(held, [*made.parameters(), *made.buffers()], strict=True):
        if new is not convert(old):  # TorchScript makes its own copies
            new.data = convert(old).data
    for part in made.modules():
        if isinstance(part, loaded().nn.RNNBase):
            part.flatten_parameters()
    return made


def version(tensor: Any) -> int | None:
    """How many in-place operations PyTorch has run on a tensor, if it keeps count."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def memory(tensor: Any) -> tuple[str, int, int] | None:
    """The device type, address and length in bytes of the memory that a plain tensor spans."""
    torch = loaded()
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


def is_tracing() -> bool:
    """Whether the running code is only being traced into a graph, for export or TorchScript."""
    torch = loaded()
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())


def devices_of(module: object, example: Any) -> list[Any]:
    """The devices of a module's first parameter and of an input, where those are tensors."""
    weight = next(loaded().nn.Module.parameters(module), None) if is_module(module) else None
    return [t.device for t in (weight, example) if t is not None and is_tensor(t)]


def thread_count() -> int | None:
    torch = loaded()
    return int(torch.get_num_threads()) if torch else None


def rank_and_size() -> tuple[int, int] | None:
    """This process's rank and the world size; None until there is a default process group."""
    distributed = getattr(loaded(), "distributed", None)
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()
