"""Other releases of the libraries beside PyTorch, through stand-ins with their signatures."""

import ctypes
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from truelap.backends import cupy
from truelap.backends.cuda import driver
from truelap.system import nvml


def test_pynvml_11_4_takes_and_gives_bytes_and_lacks_newer_functions(monkeypatch, request):
    old = SimpleNamespace(
        NVMLError=type("NVMLError", (Exception,), {}),
        NVML_CLOCK_SM=1,
        nvmlInit=int,
        nvmlDeviceGetHandleByUUID=ctypes.c_char_p,
        nvmlSystemGetDriverVersion=lambda: b"535.54",
        nvmlDeviceGetClockInfo=lambda gpu, clock: 1410,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda gpu: 4,
        nvmlDeviceGetPowerUsage=lambda gpu: 70_000,
    )
    monkeypatch.setitem(sys.modules, "pynvml", old)
    uuid = f"GPU-{request.node.name}"  # answers are cached by it
    assert (nvml.driver_version(uuid), nvml.watts(uuid)) == ("535.54", 70)
    assert nvml.health(uuid) == nvml.Health(1410, None, (nvml.POWER_CAP,), None)


def test_cupy_12_tells_only_the_current_devices_stream(monkeypatch):
    current = [0]

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    cuda = SimpleNamespace(
        Device=device, get_current_stream=lambda: SimpleNamespace(ptr=100 + current[-1])
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    assert (cupy.current_stream(1), current) == (101, [0])


@pytest.mark.parametrize(
    "loaded", ["libcupti.so.13", "libcupti.so.12", "libcupti.so.11.8", "libcublas.so.11"]
)
def test_the_nvidia_library_that_is_loaded_is_the_one_used(loaded, monkeypatch):
    def load(name, mode=0):
        if (name, mode) != (loaded, os.RTLD_NOLOAD):
            raise OSError(name)
        return name

    monkeypatch.setattr(ctypes, "CDLL", load)
    assert driver.nvidia_library(loaded[3:].partition(".")[0]) == loaded
