"""Reading and writing the values of arrays where they lie, on the host or on an NVIDIA GPU."""

import sys
from contextlib import suppress
from typing import Any

from truelap.backends import arrays, pytorch
from truelap.backends.arrays import to_numpy

# Types with few operators in PyTorch and none in CuPy, which are compared on the host.
_RARE_TYPES = ("uint16", "uint32", "uint64", "complex32")


def library_of(values: Any) -> Any:
    """The module whose functions work on an array: torch, cupy or numpy."""
    return sys.modules[arrays.framework_of(values) or "numpy"]


def readable(array: Any) -> Any:
    """An array's values for NumPy or, if they are on an NVIDIA GPU, for PyTorch or CuPy there.

    It shares the array's memory where it can.
    """
    framework, dtype = arrays.framework_of(array), arrays.dtype_of(array)
    if framework == "numpy" and array.dtype.isbuiltin == 1:
        return sys.modules["numpy"].asarray(array)
    if framework == "cupy":
        return array
    if arrays.is_key(array):
        return to_numpy(array)
    if framework == "jax" and {device.platform for device in array.devices()} == {"gpu"}:
        other = pytorch.gpu_started() or sys.modules.get("cupy")
        with suppress(RuntimeError, TypeError, ValueError, BufferError):  # as if it is sharded
            if other:
                return readable(other.from_dlpack(array.block_until_ready()))
    if framework == "torch" and array.is_cuda and pytorch.memory(array):
        values = array.detach().resolve_conj().resolve_neg()
        if dtype not in _RARE_TYPES and not array.is_quantized:
            return values.float() if dtype.startswith("float8") else values
    return to_numpy(array)


def snapshot(array: Any, on_host: bool = False) -> Any:
    """A copy of `readable(array)`, which goes to the host if the GPU has no room for it."""
    values = readable(array)
    if arrays.framework_of(values) == "numpy":
        return values.copy() if arrays.framework_of(array) == "numpy" else values
    if not on_host:
        with suppress(RuntimeError, MemoryError):
            return values.clone() if pytorch.is_tensor(values) else values.copy()
    return to_numpy(values)


def side_by_side(one: Any, other: Any) -> tuple[Any, Any]:
    """Two `readable` arrays in one library and on one device: their own, or else the host."""
    same = type(one) is type(other) and getattr(one, "device", 0) == getattr(other, "device", 0)
    if same:
        return one, other
    return tuple(v if arrays.framework_of(v) == "numpy" else to_numpy(v) for v in (one, other))


def kind_of(values: Any) -> str:
    """NumPy's letter for the kind of an array's type: f, c, b, i, u or another."""
    if not pytorch.is_tensor(values):
        return "f" if "float" in str(values.dtype) else str(values.dtype.kind)
    if values.is_floating_point() or values.is_complex():
        return "c" if values.is_complex() else "f"
    return "b" if arrays.dtype_of(values) == "bool" else "i"


def cast(values: Any, dtype: str) -> Any:
    if pytorch.is_tensor(values):
        return values.to(getattr(sys.modules["torch"], dtype))
    return values.astype(dtype, copy=False)


def in_float64(values: Any) -> Any:
    return cast(values, "complex128" if kind_of(values) == "c" else "float64")


def identical(one: Any, other: Any) -> bool:
    """Whether two `readable` arrays hold the same values, NaN included."""
    one, other = side_by_side(one, other)
    if one.shape != other.shape:
        return False
    same = one == other
    return bool(same.all() or (same | ((one != one) & (other != other))).all())


def positions(values: Any) -> Any:
    """Each element's index in a flat copy, as an array of the same shape, library and device."""
    if pytorch.is_tensor(values):
        flat = sys.modules["torch"].arange(values.numel(), device=values.device)
    else:
        flat = library_of(values).arange(values.size, dtype="int64")
    return flat.reshape(values.shape)


def is_writable(array: Any) -> bool:
    """Whether `overwrite` can change an array, without changing a file or another process."""
    framework = arrays.framework_of(array)
    if framework == "torch":
        if not (memory := pytorch.memory(array)) or array.is_quantized:
            return False
        strides, own = array.stride(), memory[0] != "cpu" or array.untyped_storage().resizable()
    elif framework == "cupy":
        strides, own = array.strides, True
    elif framework == "numpy" and array.flags.writeable:
        strides, own = array.strides, getattr(array.base, "base", None) is None
        own = own and isinstance(array.base, (type(None), sys.modules["numpy"].ndarray))
    else:
        return False
    repeats = any(step == 0 and size > 1 for step, size in zip(strides, array.shape, strict=True))
    return not repeats and (own or _is_private(arrays.address(array)))


def _is_private(address: int) -> bool:
    with suppress(OSError), open("/proc/self/maps", "rb") as regions:
        for span, access, *_ in map(bytes.split, regions):
            start, end = (int(edge, 16) for edge in span.split(b"-"))
            if start <= address < end:
                return access.startswith(b"rw") and access.endswith(b"p")
    return False


def overwrite(array: Any, values: Any) -> None:
    """Write values into an array's own memory. Autograd graphs that hold the array stay valid."""
    if not pytorch.is_tensor(array):
        array[...] = library_of(array).asarray(values)
        return
    torch = sys.modules["torch"]
    with torch.inference_mode(array.is_inference()):
        array.data.copy_(torch.as_tensor(values))


def filled_like(array: Any, values: Any) -> Any:
    """A new array of the same framework, type and device as `array`, with these values."""
    framework = arrays.framework_of(array)
    if framework == "jax":
        jax = sys.modules["jax"]
        host = values if arrays.framework_of(values) == "numpy" else to_numpy(values)
        return jax.device_put(host.astype(array.dtype), array.sharding if array.committed else None)
    if framework == "torch":
        made = sys.modules["torch"].empty_like(array).requires_grad_(array.requires_grad)
    else:
        made = library_of(array).empty_like(array, subok=False if framework == "numpy" else None)
    overwrite(made, values)
    return made
