"""Launching the kernels in kernels.ptx."""

from ctypes import addressof, byref, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from truelap.backends.cuda import driver
from truelap.backends.cuda.driver import Context, CudaError
from truelap.core.errors import Unavailable

SPIN, GATE, FLUSH = "truelap_spin", "truelap_gate", "truelap_flush"
MARK, JOIN = "truelap_mark", "truelap_join"
READ, MULTIPLY_ADD = "truelap_read", "truelap_multiply_add"


class Launch:
    """A kernel with its 64-bit arguments, prepared so that launching it costs little."""

    def __init__(
        self, context: Context, name: str, *arguments: int, blocks: int = 1, threads: int = 1
    ) -> None:
        self._context = context
        self._values = [c_uint64(argument) for argument in arguments]
        self._pointers = (c_void_p * len(arguments))(*map(addressof, self._values))
        try:
            with context:
                # Cache by the context's id: its handle can be reused after a device reset.
                identity = c_uint64()
                driver.call("cuCtxGetId", None, byref(identity))
                self._kernel = (_function(identity.value, name), blocks, 1, 1, threads, 1, 1, 0)
        except (CudaError, AttributeError) as error:  # drivers before CUDA 12 lack cuCtxGetId
            raise Unavailable(f"truelap's own kernels do not load here ({error})") from None

    def __call__(self, stream: int = 0) -> None:
        with self._context:
            driver.call("cuLaunchKernel", *self._kernel, c_void_p(stream), self._pointers, None)


def spin(context: Context, seconds: float) -> Launch:
    return Launch(context, SPIN, round(seconds * 1e9))


@cache
def _function(context_id: int, name: str) -> c_void_p:
    module = _module(context_id)
    return c_void_p(driver.fetch(c_void_p, "cuModuleGetFunction", module, name.encode()))


@cache
def _module(context_id: int) -> c_void_p:
    source = Path(__file__).with_name("kernels.ptx").read_bytes()
    return c_void_p(driver.fetch(c_void_p, "cuModuleLoadData", source))
