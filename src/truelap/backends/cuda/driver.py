"""The CUDA driver API. Only `start` and `open_context` initialise the driver or a GPU."""

import ctypes
import os
import sys
import uuid
from collections.abc import Iterable
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache
from typing import Any

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_LIBRARY_VERSIONS = ("13", "12", "11.8", "11")  # CUDA 11's CUPTI has the minor version in its name
_MULTIPROCESSORS, _L2_CACHE_SIZE = 16, 38  # cuda.h: device attributes
_CAPABILITY = 75, 76  # cuda.h: the attributes for the major and the minor compute capability
# cuda.h: the attributes for the most that a multiprocessor holds, under `Multiprocessors`'s names
_EACH_MULTIPROCESSOR = {
    "threads": 39,
    "blocks": 106,
    "registers": 82,
    "shared_bytes": 81,
    "reserved_shared_bytes": 111,
}
CAPTURING = 1  # cuda.h: CU_STREAM_CAPTURE_STATUS_ACTIVE
_NOT_READY = 600  # cuda.h: CUDA_ERROR_NOT_READY
_library: ctypes.CDLL | None = None


class CudaError(RuntimeError):
    pass


def _load(only_if_loaded: bool = True) -> ctypes.CDLL | None:
    global _library
    if _library is None:
        try:
            _library = ctypes.CDLL(_LIBRARY, getattr(os, "RTLD_NOLOAD", 0) if only_if_loaded else 0)
        except OSError:
            return None
    return _library


def nvidia_library(name: str) -> ctypes.CDLL:
    """Load an NVIDIA library. A copy that is already loaded comes first, as two would conflict."""
    for version in _LIBRARY_VERSIONS:
        with suppress(OSError, AttributeError):
            return ctypes.CDLL(f"lib{name}.so.{version}", os.RTLD_NOLOAD)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError, ValueError) as error:
        raise OSError(error) from None


def call(function: str, *arguments: Any) -> None:
    if (library := _library or _load()) is None:
        raise CudaError("the CUDA driver is not loaded")
    if status := getattr(library, function)(*arguments):
        text = c_char_p()
        library.cuGetErrorString(status, byref(text))
        raise CudaError(f"CUDA error in {function}: {(text.value or b'').decode() or status}")


def is_ready(query: str, *arguments: Any) -> bool:
    """Whether an event or a stream has finished. The driver must be loaded."""
    status = getattr(_library, query)(*arguments)
    if status not in (0, _NOT_READY):
        raise CudaError(f"CUDA error in {query}: {status}")
    return not status


def fetch(kind: Any, function: str, *arguments: Any) -> Any:
    """The value of ctypes type `kind` that a function returns through its first argument."""
    out = kind()
    call(function, byref(out), *arguments)
    return out.value


@dataclass(frozen=True)
class Context:
    """A context on one GPU. `with` makes it current and then puts the previous one back."""

    index: int
    handle: int

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", c_void_p(self.handle))

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent_v2", None)

    def synchronize(self) -> None:
        with self:
            call("cuCtxSynchronize")


def release(context: Context, function: str, handle: int) -> None:
    """Free a handle. After a fault on the GPU that fails, and the error must not hide the fault."""
    with suppress(CudaError), context:
        call(function, c_void_p(handle))


def drain(contexts: Iterable[Context]) -> None:
    """Synchronise contexts during clean-up, when a new error must not hide an earlier one."""
    for context in contexts:
        with suppress(CudaError):
            context.synchronize()


def _device_count() -> int:
    """The number of GPUs; 0 until something has initialised the driver, and again after a fork."""
    count = c_int()
    library = _load()
    return count.value if library and library.cuDeviceGetCount(byref(count)) == 0 else 0


def start() -> int:
    """Initialise the driver, and count the GPUs."""
    library = _load(only_if_loaded=False)
    return _device_count() if library and library.cuInit(0) == 0 else 0


def open_context(index: int) -> Context:
    """A GPU's primary context, the one that frameworks share. It lasts as long as the process."""
    return Context(index, fetch(c_void_p, "cuDevicePrimaryCtxRetain", index))


def current_context() -> Context | None:
    if _device_count() and (handle := fetch(c_void_p, "cuCtxGetCurrent")):
        return Context(fetch(c_int, "cuCtxGetDevice"), handle)
    return None


def active_contexts() -> tuple[Context, ...]:
    """The primary contexts that exist, and the current context if it is another."""
    contexts = []
    for index in range(_device_count()):
        active = c_int()
        call("cuDevicePrimaryCtxGetState", index, byref(c_uint()), byref(active))
        if active.value:
            contexts.append(open_context(index))
            call("cuDevicePrimaryCtxRelease_v2", index)
    current = current_context()
    return tuple(contexts if current is None or current in contexts else [*contexts, current])


def read(address: int, length: int) -> bytes:
    """GPU memory, copied without launching a kernel. A context must be current."""
    copy = ctypes.create_string_buffer(length)
    call("cuMemcpyDtoH_v2", copy, c_uint64(address), c_size_t(length))
    return copy.raw


def free_and_total_memory(context: Context) -> tuple[int, int]:
    total = c_size_t()
    with context:
        return fetch(c_size_t, "cuMemGetInfo_v2", byref(total)), total.value


def capture_status(stream: int) -> int:
    """A stream's graph capture: 0 for none, CAPTURING, or 2 if it has been invalidated."""
    status = c_int()
    call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return status.value


def cuda_version() -> str:
    version = fetch(c_int, "cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


@dataclass(frozen=True)
class Properties:
    name: str
    uuid: str
    memory_bytes: int
    l2_bytes: int
    multiprocessors: int
    capability: str = "0.0"  # the compute capability, such as "9.0"
    each_multiprocessor: dict[str, int] = field(default_factory=dict)

    def described(self) -> dict[str, Any]:
        """The properties for a saved result, without the UUID, which would identify the card."""
        facts = {name: value for name, value in vars(self).items() if name != "uuid"}
        return facts | {"cuda": cuda_version()}


@cache
def properties(index: int) -> Properties:
    name, identifier = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuDeviceGetName", name, len(name), index)
    # Under MIG, this (unlike _v2) gives the whole card's UUID, which NVML needs to read clocks.
    call("cuDeviceGetUuid", identifier, index)
    return Properties(
        name=name.value.decode(errors="replace"),
        uuid=f"GPU-{uuid.UUID(bytes=identifier.raw)}",
        memory_bytes=fetch(c_size_t, "cuDeviceTotalMem_v2", index),
        l2_bytes=fetch(c_int, "cuDeviceGetAttribute", _L2_CACHE_SIZE, index),
        multiprocessors=fetch(c_int, "cuDeviceGetAttribute", _MULTIPROCESSORS, index),
        capability=".".join(
            str(fetch(c_int, "cuDeviceGetAttribute", n, index)) for n in _CAPABILITY
        ),
        each_multiprocessor={
            name: fetch(c_int, "cuDeviceGetAttribute", attribute, index)
            for name, attribute in _EACH_MULTIPROCESSOR.items()
        },
    )
