"""Launching the kernels in kernels.ptx."""

from ctypes import addressof, byref, c_uint64, c_void_p
from functools import cache
from pathlib import Path

from truelap.backends.cuda import driver
from truelap.backends.cuda.driver import Context

MARK = "truelap_mark"
_FLUSH_THREADS = 256
FLUSH_BLOCK_BYTES = 16 * _FLUSH_THREADS


def spin(context: Context, seconds: float, stream: int = 0) -> None:
    _launch(context, "truelap_spin", (round(seconds * 1e9),), stream)


def gate(context: Context, flags: int, seconds: float, stream: int) -> None:
    _launch(context, "truelap_gate", (flags, round(seconds * 1e9)), stream)


def mark(context: Context) -> None:
    _launch(context, MARK, ())


def flush(context: Context, address: int, blocks: int) -> None:
    _launch(context, "truelap_flush", (address,), blocks=blocks, threads=_FLUSH_THREADS)


def _launch(
    context: Context,
    name: str,
    arguments: tuple[int, ...],
    stream: int = 0,
    blocks: int = 1,
    threads: int = 1,
) -> None:
    values = [c_uint64(argument) for argument in arguments]
    pointers = (c_void_p * len(values))(*map(addressof, values))
    shape = (blocks, 1, 1, threads, 1, 1)
    with context:
        # A handle can come back after a device reset; an id cannot.
        identity = c_uint64()
        driver.call("cuCtxGetId", None, byref(identity))
        function = _function(identity.value, name)
        driver.call("cuLaunchKernel", function, *shape, 0, c_void_p(stream), pointers, None)


@cache
def _function(context_id: int, name: str) -> c_void_p:
    module = _module(context_id)
    return c_void_p(driver.fetch(c_void_p, "cuModuleGetFunction", module, name.encode()))


@cache
def _module(context_id: int) -> c_void_p:
    source = Path(__file__).with_name("kernels.ptx").read_bytes()
    return c_void_p(driver.fetch(c_void_p, "cuModuleLoadData", source))
