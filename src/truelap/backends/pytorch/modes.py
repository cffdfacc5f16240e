"""PyTorch's modes and flags: reading them, and carrying them to another thread or process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from truelap.backends.pytorch import gpu_started, loaded


def of_this_thread() -> Callable[[], AbstractContextManager[object]]:
    """A context manager that gives another thread this one's grad, inference and autocast modes."""
    if not (torch := loaded()):
        return nullcontext
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    autocast = {
        kind: torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda", "xpu", "mps")
        if torch.is_autocast_enabled(kind)
    }

    @contextmanager
    def entered() -> Iterator[None]:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), ExitStack() as stack:
            for kind, dtype in autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return entered


def _flag_holders() -> list[tuple[Any, str]]:
    backends = loaded().backends
    precise = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    switches = ("enabled", "benchmark", "deterministic")
    return [*((p, "fp32_precision") for p in precise), *((backends.cudnn, s) for s in switches)]


def global_flags() -> tuple[Any, ...]:
    """PyTorch's settings that affect speed, for `set_global_flags` in another process."""
    torch = loaded()
    device = torch.cuda.current_device() if gpu_started() else None
    values = [getattr(*flag) for flag in _flag_holders()]
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads()
    return values, *modes, device, torch.multiprocessing.get_start_method(allow_none=True)


def set_global_flags(flags: tuple[Any, ...]) -> None:
    torch, (values, dtype, grad, threads, device, start_method) = loaded(), flags
    for flag, value in zip(_flag_holders(), values, strict=True):
        if getattr(*flag) != value:
            setattr(*flag, value)
    torch.set_default_dtype(dtype)
    torch.set_grad_enabled(grad)
    torch.set_num_threads(threads)
    torch.multiprocessing.set_start_method(start_method, force=True)
    if device is not None:
        torch.cuda.set_device(device)


def allows_tf32(in_cudnn: bool) -> bool:
    backends = loaded().backends
    flags = getattr(backends.cudnn, "conv", None) if in_cudnn else backends.cuda.matmul
    return getattr(flags, "fp32_precision", None) == "tf32"


@contextmanager
def without_tf32() -> Iterator[None]:
    backends = loaded() and loaded().backends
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
    torch = loaded()
    return bool(torch and torch.backends.cudnn.benchmark)
