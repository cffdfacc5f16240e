"""Where truelap hooks into a running PyTorch, as `module:attribute`. Absent ones are skipped."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from truelap.core.log import tolerating

MODULE_CALL = "torch.nn:Module.__call__"
# Both `backward` and `grad` look this up when they run, however they were imported.
BACKWARD = "torch.autograd:_engine_run_backward"
LOADER_START = "torch.utils.data:DataLoader.__iter__"
LOADER_NEXT = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
FETCHES = (
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch",
)
FETCHERS_COLLATE = "collate_fn"  # the attribute in which a fetcher keeps the collate function
PIN = "torch.utils.data._utils.pin_memory:pin_memory"
WORKER_DIED = "DataLoader worker (pid"  # only these words mark the RuntimeError for a dead worker
SCALER = tuple(f"torch.amp:GradScaler.{name}" for name in ("step", "update", "unscale_"))
REGION_ENTER = "torch.autograd.profiler:record_function.__enter__"
REGION_EXIT = "torch.autograd.profiler:record_function.__exit__"
STEP_REGION = "Optimizer.step#"
OPTIMIZER_REGIONS = (STEP_REGION, "Optimizer.zero_grad#")
CAPTURE = "torch.cuda:CUDAGraph.capture_begin"
REPLAY = "torch.cuda:CUDAGraph.replay"
PROFILER_START = "torch.autograd.profiler:profile._prepare_trace"
DYNAMO = "torch._dynamo"
# Dynamo calls these around each compilation, and in later releases around Inductor's late work too.
COMPILE_BEGINS, COMPILE_ENDS = (
    f"torch._dynamo.callback:CompilationCallbackHandler.run_{end}_callbacks"
    for end in ("start", "end")
)
ANOMALY_STACK = "torch.fx.traceback:format_stack"  # anomaly detection calls it for each operator
# A compiled function calls this as it begins and as it ends, and runs no other code of its own.
AROUND_COMPILED = "torch._dynamo.eval_frame:set_skip_guard_eval_unsafe"
# Dynamo takes a short cut through modules whose `__call__` is the one that it has noted here.
KNOWN_MODULE_CALLS = (
    "torch._dynamo.utils:unpatched_nn_module_call",
    "torch._dynamo.variables.nn_module:unpatched_nn_module_call",
)

GROUP_SET_UP = "torch.distributed:init_process_group"
# The group's methods are hooked, as Dynamo knows torch.distributed's functions by their identity.
COLLECTIVES = tuple(
    f"torch.distributed:ProcessGroup.{name}"
    for name in (
        *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter"),
        *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
        *("all_gather_single", "all_gather_single_coalesced", "alltoall", "alltoall_base"),
        *("all_to_all_single", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
        *("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
        *("gather_single", "gather_into_tensor", "barrier", "monitored_barrier"),
    )
)
POINT_TO_POINT = tuple(
    f"torch.distributed:ProcessGroup.{name}" for name in ("send", "recv", "recv_anysource")
)
# DDP shares its buffers through `_broadcast_coalesced`, at the start of each forward pass.
COLLECTIVE_WAITS = ("torch.distributed:Work.wait", "torch.distributed:_broadcast_coalesced")

READERS = (
    *("PIL.Image:open", "pathlib:Path.read_bytes", "numpy:load", "numpy:fromfile", "torch:load"),
    *("torchvision.io:read_file", "torchvision.io.image:read_file"),
)
DECODERS = (
    *("PIL.ImageFile:ImageFile.load", "cv2:imread", "cv2:imdecode", "torchaudio:load"),
    *(f"torchvision.io:{name}" for name in ("read_image", "decode_image", "decode_jpeg")),
    "torchvision.io:decode_png",
)

# The functions in which PyTorch and Triton compile or tune.
COMPILERS = (
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
    "torch._inductor.compile_fx:compile_fx_inner",
    *(f"triton.runtime.jit:JITFunction.{name}" for name in ("_do_compile", "create_binder")),
    *(f"triton.runtime.build:compile_module_from_{source}" for source in ("src", "file")),
    *(f"triton.compiler.compiler:{name}" for name in ("compile", "CompiledKernel._init_handles")),
)
TUNERS = (
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.autotune_to_one_config",
    "triton.runtime.autotuner:Autotuner._bench",
)
# Inductor keeps these folders in its default cache, wherever the rest has been moved.
FIXED_CACHE_FOLDERS = tuple(f"torch._inductor.codecache:_HEADER_{n}" for n in ("DIR", "LOCK_DIR"))
FIXED_CACHE_ROOT = "precompiled_headers"
# Where Triton's cache is without TRITON_CACHE_DIR. In Triton 3.0 this ignores TRITON_HOME.
TRITON_CACHE = "triton.runtime.cache:default_cache_dir"


def never_compile(function: Callable[..., Any], *, nor_its_callees: bool) -> None:
    """Have Dynamo skip one of truelap's functions, which it would compile between two graphs."""
    frames = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)
    if frames and hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        inner = action.SKIP if nor_its_callees else action.DEFAULT
        strategy = frames._FrameExecStrategy(action.SKIP, inner)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif frames and nor_its_callees and hasattr(frames, "skip_code_recursive_flag"):
        _skip_with_callees(function.__code__, frames)
    elif frames and hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)


@cache
def _skip_with_callees(code: CodeType, frames: Any) -> None:
    """PyTorch 2.6 takes this order only as its compiler's answer when the code starts to run.

    So start the code once, with no globals, cells or arguments through which it could do anything.
    """
    cells = tuple(CellType() for _ in code.co_freevars)
    hollow = FunctionType(code, {"__builtins__": {}}, closure=cells)
    with suppress(NameError, AttributeError, TypeError):
        usual = frames.set_eval_frame(lambda *_: frames.skip_code_recursive_flag)
        try:
            hollow(*[None] * code.co_argcount)
        finally:
            frames.set_eval_frame(usual)


def current_compilation_getter() -> Callable[[], object]:
    """A function whose result is true while Dynamo is at work on this thread."""
    getter: Callable[[], object] = import_module("torch._guards").CompileContext.try_get
    return getter


def runs_compiled_code(code: CodeType) -> bool:
    """Whether a function of `torch._dynamo.eval_frame` is torch.compile's wrapper."""
    # Up to 2.7 the wrapper shares its name with that of `disable`, which closes over no callback.
    old = code.co_name == "_fn" and "callback" in code.co_freevars
    return old or code.co_name == "compile_wrapper"


def compiled_function(frame: FrameType) -> Any:
    """The function that a frame calling `AROUND_COMPILED` is about to run, if it is compiled."""
    return frame.f_locals.get("fn") if runs_compiled_code(frame.f_code) else None


def compiled_call(frame: FrameType) -> tuple[Any, Any]:
    """The positional and keyword arguments of the function that `compiled_function` gives."""
    names = frame.f_locals
    return names.get("args", ()), names.get("kwargs", {})


def optimizer_call(frame: FrameType) -> tuple[Any, Any]:
    """The optimizer in the frame that enters a `STEP_REGION`, and its closure, if any."""
    names = frame.f_locals
    optimizer, *rest = names.get("args") or [None]
    return optimizer, rest[0] if rest else names.get("kwargs", {}).get("closure")


def after_last_gradient(output: Any, callback: Callable[[], None]) -> Callable[[], None]:
    """Call back late in the next backward pass, before DDP waits. The result removes the hook."""
    engine = sys.modules["torch"].autograd.Variable._execution_engine

    def first_node(gradients: object) -> None:
        engine.queue_callback(callback)  # callbacks run in the order in which they were queued

    never_compile(first_node, nor_its_callees=True)
    node = getattr(output, "grad_fn", None)
    undo: Callable[[], None] = node.register_prehook(first_node).remove if node else lambda: None
    return undo


def collectives_by_group() -> dict[Any, int]:
    """How many collectives each process group has begun, including those from C++, as DDP's are."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    counts = {}
    for group in list(getattr(world, "pg_map", ())):
        with suppress(AttributeError, RuntimeError):
            counts[group] = group._get_sequence_number_for_group()
    return counts


hooks_of_tensor = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")  # dicts, or None
HOOKS_OF_OPTIMIZER = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def global_hooks() -> list[Any]:
    """The dicts of the hooks that run for every module."""
    held = vars(sys.modules["torch.nn.modules.module"])
    return [it for name, it in held.items() if name.startswith("_global_") and "hooks" in name]


def has_optimizer() -> bool:
    """Whether the program has made an optimizer: PyTorch then marks its class's `step`."""
    torch = sys.modules.get("torch")
    classes = [torch.optim.Optimizer] if torch else []
    for known in classes:
        classes += known.__subclasses__()
    return any(getattr(known.step, "hooked", False) for known in classes)


def raw_stream_getter() -> Callable[[int], int] | None:
    """A function for a GPU's current stream, 20 times quicker than `torch.cuda.current_stream`."""
    torch = sys.modules.get("torch")
    started = torch and torch.cuda.is_initialized()
    return getattr(torch._C, "_cuda_getCurrentRawStream", None) if torch and started else None


def loader_of(iterator: Any) -> tuple[Any, int, int | None]:
    """The dataset, worker count and batch size behind a DataLoader's iterator."""
    size = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    workers = getattr(iterator, "_num_workers", 0)
    return getattr(iterator, "_dataset", None), workers, size if isinstance(size, int) else None


def loads_in_workers(value: object) -> bool:
    """Whether a value is a DataLoader's iterator that has worker processes."""
    return type(value).__name__ == "_MultiProcessingDataLoaderIter"


def samples_in_epoch(iterator: Any) -> int | None:
    """The length of an iterator's sampler, if it is PyTorch's own: another's `len` may shuffle."""
    batching = getattr(iterator, "_index_sampler", None)
    sampler: Any = getattr(batching, "sampler", None)
    if all(type(part).__module__.startswith("torch.") for part in (batching, sampler)):
        with tolerating("asking a sampler for its length"), suppress(TypeError):  # no length
            return len(sampler)
    return None


def batches_given(iterator: Any) -> int:
    """How many batches a DataLoader's iterator, or that of `prefetch`, has given in this epoch."""
    return getattr(iterator, "_num_yielded", 0) or getattr(iterator, "batches_given", 0)


def forget_iterator(loader: Any) -> None:
    """Make a DataLoader drop its iterator, and with it any persistent workers."""
    vars(loader)["_iterator"] = None


def accumulates_gradients(backward_options: Mapping[str, Any]) -> bool:
    """Whether `BACKWARD` was called for `backward`, and not for `autograd.grad`."""
    return bool(backward_options.get("accumulate_grad", True))


def is_compiled(function: object) -> bool:
    return hasattr(function, "get_compiler_config")


def fetcher_parts(fetcher: Any) -> tuple[Any, bool]:
    """The dataset of the object behind `FETCHES`, and whether it collates samples into batches."""
    return fetcher.dataset, fetcher.auto_collation
