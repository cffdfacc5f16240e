"""What truelap asks of PyTorch, private names included. It never imports or starts it."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

# Functions, by module, in which PyTorch and Triton compile or tune. Absent ones are skipped.
COMPILERS = {
    "torch._dynamo.convert_frame": ("CatchErrorsWrapper.__call__",),
    "torch._inductor.compile_fx": ("compile_fx_inner",),
    "triton.runtime.jit": ("JITFunction._do_compile", "JITFunction.create_binder"),
    "triton.runtime.build": ("compile_module_from_src",),
    "triton.compiler.compiler": ("compile", "CompiledKernel._init_handles"),
}
TUNERS = {
    "torch._inductor.runtime.triton_heuristics": ("CachingAutotuner.autotune_to_one_config",),
    "triton.runtime.autotuner": ("Autotuner._bench",),
}
# Inductor keeps these folders in its default cache, wherever the rest has been moved.
FIXED_CACHE_FOLDERS = {"torch._inductor.codecache": ("_HEADER_DIR", "_HEADER_LOCK_DIR")}
FIXED_CACHE_ROOT = "precompiled_headers"
_MOST_MEMORY_EVENTS = 1_000_000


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


@cache
def spare_stream(index: int, number: int) -> Any:
    """Always the same ones, because cuBLAS keeps a workspace for each stream that it meets."""
    return _loaded().cuda.Stream(index)


def use_spare_stream(index: int, number: int) -> int | None:
    """Make one of truelap's streams this thread's current one."""
    if not (torch := _gpu_started()):
        return None
    stream = spare_stream(index, number)
    with torch.cuda.device(index):  # setting a stream would also make its GPU current
        torch.cuda.set_stream(stream)
    return int(stream.cuda_stream)


def thread_modes() -> Callable[[], AbstractContextManager[object]]:
    """For another thread to enter: this one's grad, inference and autocast modes."""
    if not (torch := _loaded()):
        return nullcontext
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocast = {
        kind: torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda", "xpu", "mps")
        if torch.is_autocast_enabled(kind)
    }

    @contextmanager
    def modes() -> Iterator[None]:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), ExitStack() as stack:
            for kind, dtype in autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return modes


def compiled_graphs() -> int:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def driver_allocations() -> int:
    if not (torch := _gpu_started()):
        return 0
    stats = map(torch.cuda.memory_stats_as_nested_dict, range(torch.cuda.device_count()))
    return sum(device.get("num_device_alloc", 0) for device in stats)


def release_pool() -> None:
    if torch := _gpu_started():
        with suppress(RuntimeError):  # after a fault on the GPU
            torch.cuda.empty_cache()


def pool_bytes() -> int:
    torch = _gpu_started()
    return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))) if torch else 0


@contextmanager
def watching_memory(index: int) -> Iterator[tuple[int, list[int]] | None]:
    """Yields the bytes in use, and a list that gets each change to them when the block ends.

    The allocator's own peak would have to be reset, and the program may be relying on it.
    """
    torch = _gpu_started()
    record = torch and getattr(torch.cuda.memory, "_record_memory_history", None)
    # A history that the program is recording must be left alone.
    busy = torch and getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)()
    if not record or busy or torch.cuda.get_allocator_backend() != "native":
        yield None
        return
    changes: list[int] = []
    record(enabled="all", context=None, max_entries=_MOST_MEMORY_EVENTS, clear_history=True)
    try:
        yield torch.cuda.memory_allocated(index), changes
        signs = {"alloc": 1, "free_requested": -1}
        history = torch.cuda.memory._snapshot()["device_traces"][index]
        changes += [signs.get(event["action"], 0) * event["size"] for event in history]
    finally:
        record(enabled=None)


def other_accelerator() -> str | None:
    """The type of PyTorch's accelerator if it is not NVIDIA's. ROCm calls itself "cuda"."""
    torch = _loaded()
    device = torch.accelerator.current_accelerator() if hasattr(torch, "accelerator") else None
    if device is None or (device.type == "cuda" and not torch.version.hip):
        return None
    return str(device.type)


def has_accelerator() -> bool:
    """Whether this PyTorch was built for one. Asking starts nothing."""
    return _loaded().accelerator.current_accelerator() is not None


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


def is_module(value: object) -> bool:
    torch = _loaded()
    return bool(torch) and isinstance(value, torch.nn.Module)


def is_collective(value: object) -> bool:
    """The handle of one that was started with `async_op=True`."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed"), "Work", ()))


def is_optimizer(value: object) -> bool:
    torch = _loaded()
    return bool(torch) and isinstance(value, torch.optim.Optimizer)


def copy_module(module: Any, convert: Callable[[Any], Any]) -> Any:
    """A deep copy in which `convert` has replaced each tensor, also those that `to` would miss.

    `convert` must give the same object each time that it is given a tensor.
    """
    held = [*module.parameters(), *module.buffers()]
    loose = [
        value for part in module.modules() for value in vars(part).values() if is_tensor(value)
    ]
    made = copy.deepcopy(module, {id(tensor): convert(tensor) for tensor in (*held, *loose)})
    for old, new in zip(held, [*made.parameters(), *made.buffers()], strict=True):
        if new is not convert(old):  # TorchScript makes its own copies
            new.data = convert(old).data
    for part in made.modules():
        if isinstance(part, _loaded().nn.RNNBase):
            part.flatten_parameters()
    return made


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


def is_loaded() -> bool:
    return bool(_loaded())


def is_tracing() -> bool:
    """Whether the running code only describes a graph, to export or to TorchScript."""
    torch = _loaded()
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())


def leading_size(value: Any) -> int:
    """0 unless it is a plain tensor: asking for a symbolic size would fix it."""
    torch = sys.modules["torch"]
    plain = type(value) is torch.Tensor and not value.is_nested and not torch._C._is_tracing()
    return int(value.size(0)) if plain and value.ndim else 0


def devices_of(module: object, example: Any) -> list[Any]:
    """Those of a module's first parameter and of an input, as far as they are PyTorch's."""
    weight = next(_loaded().nn.Module.parameters(module), None) if is_module(module) else None
    return [
        tensor.device for tensor in (weight, example) if tensor is not None and is_tensor(tensor)
    ]


def thread_count() -> int | None:
    torch = _loaded()
    return int(torch.get_num_threads()) if torch else None


def _flag_holders() -> list[tuple[Any, str]]:
    backends = _loaded().backends
    precise = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    switches = ("enabled", "benchmark", "deterministic")
    return [*((p, "fp32_precision") for p in precise), *((backends.cudnn, s) for s in switches)]


def global_flags() -> tuple[Any, ...]:
    """Those that bear on speed, for `set_global_flags` in another process."""
    torch = _loaded()
    device = torch.cuda.current_device() if _gpu_started() else None
    values = [getattr(*flag) for flag in _flag_holders()]
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()
    return values, *modes, device, torch.multiprocessing.get_start_method(allow_none=True)


def set_global_flags(flags: tuple[Any, ...]) -> None:
    torch, (values, dtype, grad, threads, device, start_method) = _loaded(), flags
    for flag, value in zip(_flag_holders(), values, strict=True):
        if getattr(*flag) != value:
            setattr(*flag, value)
    torch.set_default_dtype(dtype)
    torch.set_grad_enabled(grad)
    torch.set_num_threads(threads)
    torch.multiprocessing.set_start_method(start_method, force=True)
    if device is not None:
        torch.cuda.set_device(device)


def rank_and_size() -> tuple[int, int] | None:
    """This process's place in the default group, once there is one."""
    distributed = getattr(_loaded(), "distributed", None)
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def allows_tf32(in_cudnn: bool) -> bool:
    backends = _loaded().backends
    flags = getattr(backends.cudnn, "conv", None) if in_cudnn else backends.cuda.matmul
    return getattr(flags, "fp32_precision", None) == "tf32"


@contextmanager
def without_tf32() -> Iterator[None]:
    backends = _loaded() and _loaded().backends
    known = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn) if backends else ()
    switched = [flags for flags in known if flags.fp32_precision == "tf32"]
    try:
        for flags in switched:
            flags.fp32_precision = "ieee"
        yield
    finally:
        for flags in switched:
            flags.fp32_precision = "tf32"


def tunes_convolutions() -> bool:
    torch = _loaded()
    return bool(torch and torch.backends.cudnn.benchmark)


def uncompiled() -> AbstractContextManager[object]:
    """Runs compiled functions eagerly, so that watching them compiles nothing."""
    in_use = "torch._dynamo" in sys.modules
    context: AbstractContextManager[object] = (
        _loaded().compiler.set_stance("force_eager") if in_use else nullcontext()
    )
    return context


class Operation(NamedTuple):
    name: str
    arguments: dict[str, Any]
    written: tuple[str, ...]
    """The arguments that it writes to."""
    result: Any
    built_in: bool
    pytorchs_flops: Callable[[], int] | None


def watching_operators(watch: Callable[[Operation], None]) -> AbstractContextManager[object]:
    """Tells `watch` of each operator that this thread and its backward passes run.

    FlopCounterMode's formulas are used without it: it hooks every module, and mixes all dtypes.
    """
    formulas = import_module("torch.utils.flop_counter").flop_registry

    def dispatch(mode: Any, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        formula = formulas.get(op.overloadpacket)
        if formula is None and op.namespace == "aten":
            with mode:  # under inference_mode, composite operators arrive whole
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        declared = op._schema.arguments
        given = {a.name: value for a, value in zip(declared, args, strict=False)} | kwargs
        written = (a.name for a in declared if a.alias_info and a.alias_info.is_write)
        watch(
            Operation(
                name=op.overloadpacket.__name__,
                arguments=given,
                written=tuple(filter(given.__contains__, written)),
                result=result,
                built_in=op.namespace in ("aten", "prim", "profiler"),
                pytorchs_flops=formula and partial(formula, *args, **kwargs, out_val=result),
            )
        )
        return result

    base = import_module("torch.utils._python_dispatch").TorchDispatchMode
    # Without the second, the first operator would import all of Dynamo.
    members = {"__torch_dispatch__": dispatch, "_should_skip_dynamo": classmethod(lambda _: False)}
    mode: AbstractContextManager[object] = type("Watch", (base,), members)()
    return mode
