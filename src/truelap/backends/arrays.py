"""Copying NumPy, PyTorch, CuPy and JAX arrays between frameworks, devices and precisions."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import count
from typing import Any

from truelap.backends import cupy, devices, jax, pytorch
from truelap.backends.pytorch import modes
from truelap.core.errors import Unavailable

REAL_DTYPES = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}
_BLOCKS_TO_SCRUB = 4  # free blocks of each size, since a call's temporaries may take the first few
_unique = count(1)


def framework_of(value: object) -> str | None:
    """The name of the framework that an array belongs to; None for any other value."""
    for name in ("numpy", "cupy"):
        if isinstance(value, getattr(sys.modules.get(name), "ndarray", ())):
            return name
    return "torch" if pytorch.is_tensor(value) else "jax" if jax.is_array(value) else None


def dtype_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def is_key(array: Any) -> bool:
    """Whether an array is one of JAX's random keys."""
    return type(array).__name__ == "PRNGKeyArray"


def to_numpy(value: Any) -> Any:
    """An array's copy on the host, for NumPy. Float types that NumPy lacks become float32."""
    import numpy as np

    if pytorch.is_tensor(value):
        tensor = value.detach().to_dense().to("cpu", copy=True).resolve_conj().resolve_neg()
        lacking = tensor.is_floating_point() and dtype_of(tensor).startswith(("bf", "float8"))
        return (tensor.float() if lacking else tensor).numpy()
    value = sys.modules["jax"].random.key_data(value) if is_key(value) else value
    copy = value.get() if framework_of(value) == "cupy" else np.array(value)
    return copy.astype("float32") if str(copy.dtype).startswith(("bf", "float8")) else copy


def fetch(array: Any) -> Any:
    """Bring an array to the host in its framework's usual way."""
    framework = framework_of(array)
    if framework == "torch":
        return array.cpu()
    return array.get() if framework == "cupy" else array.__array__()


def placed(array: Any, device: str, numpy_as: str, wide: bool = False) -> Any:
    """An array's copy on `device`, in double precision if `wide`.

    A NumPy or CuPy array becomes an array of the framework that `numpy_as` names.
    """
    framework = framework_of(array)
    if framework == "torch":
        made, parameter = _tensor(array.detach(), device, wide), sys.modules["torch"].nn.Parameter
        if isinstance(array, parameter):
            return parameter(made, array.requires_grad)
        return made.requires_grad_(array.requires_grad)
    if is_key(array):
        return sys.modules["jax"].device_put(array, _jax_device(device))
    host = fetch(array)
    if host.dtype.kind in "OSUMm":  # objects, strings and dates, which no GPU can hold
        return host.copy()
    if wide and ("float" in str(host.dtype) or host.dtype.kind == "c"):
        host = host.astype(complex if host.dtype.kind == "c" else float)
    if "jax" in (framework, numpy_as):
        # On a CPU, JAX would share the memory, and may be allowed to overwrite it.
        own = host.copy() if device == "cpu" else host
        return sys.modules["jax"].device_put(own, _jax_device(device))
    if numpy_as == "torch":
        shareable = host.flags.forc and host.flags.writeable
        return _tensor(sys.modules["torch"].from_numpy(host if shareable else host.copy()), device)
    return host.copy(order="K") if device == "cpu" else _cupy(device).asarray(host)


def address(array: Any) -> int:
    """Where an array's data starts. An empty or immutable array gets a unique negative number."""
    framework = framework_of(array)
    if framework == "numpy" and array.size:
        return int(array.ctypes.data)
    return spanned[1] if (spanned := memory(array)) else -next(_unique)


def memory(value: object) -> tuple[str, int, int] | None:
    """The device type, address and length in bytes of a plain PyTorch or CuPy array."""
    return pytorch.memory(value) if pytorch.is_tensor(value) else cupy.memory(value)


def scrub_free_memory(like: list[Any]) -> None:
    """Fill with NaN, or -1, the free blocks that new arrays of these sizes would be given."""
    for array in like:
        framework, held = framework_of(array), []
        with suppress(RuntimeError, MemoryError):
            for _ in range(_BLOCKS_TO_SCRUB):
                if framework == "torch":
                    uint8 = sys.modules["torch"].uint8
                    held.append(array.new_full([array.nbytes], 255, dtype=uint8))
                elif framework in ("numpy", "cupy"):
                    held.append(sys.modules[framework].full(array.nbytes, 255, "u1"))


def require_usable(framework: str, device: str) -> None:
    if device == "cpu":
        return
    if framework == "jax":
        _jax_device(device)
    elif framework != "torch":
        _cupy(device)
    elif not pytorch.usable_accelerator():
        raise Unavailable("this PyTorch cannot use a GPU")


@contextmanager
def computing_on(device: str, wide: bool = False, with_jax: bool = False) -> Iterator[None]:
    with devices.made_current(device), ExitStack() as stack:
        if with_jax:
            module = sys.modules["jax"]
            stack.enter_context(module.default_device(_jax_device(device)))
            if wide:
                owner = module if hasattr(module, "enable_x64") else module.experimental
                stack.enter_context(owner.enable_x64(True))
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    with modes.without_tf32(), ExitStack() as stack:
        if jax.platform():
            stack.enter_context(sys.modules["jax"].default_matmul_precision("highest"))
        yield


def _tensor(tensor: Any, device: str, wide: bool = False) -> Any:
    module, dtype = sys.modules["torch"], tensor.dtype
    if wide and (tensor.is_floating_point() or tensor.is_complex()):
        dtype = module.complex128 if tensor.is_complex() else module.float64
    if tensor.layout is not module.strided or tensor.is_contiguous():
        return tensor.to(device, copy=True).to(dtype)  # in this order, as MPS has no float64
    # Keep the strides: a kernel that ignores them goes wrong only on non-contiguous tensors.
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return _tensor(tensor.as_strided((span,), (1,)), device, wide).as_strided(shape, strides)


def _jax_device(device: str) -> Any:
    kind, _, index = device.partition(":")
    try:
        return sys.modules["jax"].devices(kind)[int(index or 0)]
    except (RuntimeError, IndexError):
        raise Unavailable(f"this JAX cannot use {device}") from None


def _cupy(device: str) -> Any:
    if device.startswith("cuda"):
        with suppress(ImportError):
            return import_module("cupy")
    raise Unavailable("NumPy code needs CuPy, and an NVIDIA GPU, to run on a GPU")
