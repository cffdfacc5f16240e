"""PyTorch's modes and flags: reading them, and carrying them to another thread or process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from truelap.backends.pytorch import float32_flags, gpu_started, loaded

_CUDNN_SWITCHES = ("enabled", "benchmark", "deterministic")
_MATMUL_SWITCHES = (
    *(f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
    "allow_fp16_accumulation",
)


def of_this_thread() -> Callable[[], AbstractContextManager[object]]:
    """A context manager that gives another thread this one's grad, inference and autocast modes."""
    if not (torch := loaded()):
        return nullcontext
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocast = {
        kind: torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda", "xpu", "mps")
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    }

    @contextmanager
    def entered() -> Iterator[None]:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), ExitStack() as stack:
            for kind, dtype in autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return entered


def _switches() -> list[tuple[Any, str]]:
    cudnn, matmul = loaded().backends.cudnn, loaded().backends.cuda.matmul
    known = [*((cudnn, s) for s in _CUDNN_SWITCHES), *((matmul, s) for s in _MATMUL_SWITCHES)]
    return [switch for switch in known if hasattr(*switch)]


def global_flags() -> tuple[Any, ...]:
    """PyTorch's settings that affect speed, for `set_global_flags` in another process."""
    torch = loaded()
    device = torch.cuda.current_device() if gpu_started() else None
    values = [getattr(*switch) for switch in _switches()], float32_flags.read()
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()
    return values, *modes, device, torch.multiprocessing.get_start_method(allow_none=True)


def set_global_flags(flags: tuple[Any, ...]) -> None:
    torch, ((values, precision), dtype, grad, threads, device, start_method) = loaded(), flags
    for switch, value in zip(_switches(), values, strict=True):
        if getattr(*switch) != value:
            setattr(*switch, value)
    float32_flags.apply(precision)
    torch.set_default_dtype(dtype)
    torch.set_grad_enabled(grad)
    torch.set_num_threads(threads)
    torch.multiprocessing.set_start_method(start_method, force=True)
    if device is not None:
        torch.cuda.set_device(device)


def allows_tf32(in_cudnn: bool) -> bool:
    return float32_flags.allows_tf32(in_cudnn)


def without_tf32() -> AbstractContextManager[None]:
    """A context in which float32 has its full precision, by the flags of either style."""
    return float32_flags.at_full_precision() if loaded() else nullcontext()


def tunes_convolutions() -> bool:
    torch = loaded()
    return bool(torch and torch.backends.cudnn.benchmark)
