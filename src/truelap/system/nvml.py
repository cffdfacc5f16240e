"""A GPU's clock, power, throttle reasons and other users. Read-only; unknowns are None."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

_Reading = TypeVar("_Reading")
POWER_CAP = "power cap"
_POWER_NOW = 186  # nvml.h: NVML_FI_DEV_POWER_INSTANT
# NVML's other reasons (idle, application clocks, sync boost and display clocks) are not faults.
_THROTTLE_REASONS = {
    0x4: POWER_CAP,
    0x8: "hardware slowdown",
    0x20: "software thermal limit",
    0x40: "hardware thermal limit",
    0x80: "power brake",
}


@dataclass(frozen=True)
class Health:
    clock_mhz: int | None = None
    top_clock_mhz: int | None = None
    throttle_reasons: tuple[str, ...] = ()
    other_processes: int | None = None


def health(uuid: str) -> Health:
    """The state of a GPU on which this process holds a context."""
    bits = _ask(uuid, _reason_bits) or 0
    processes = _ask(uuid, lambda nvml, gpu: nvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    return Health(
        clock_mhz=clock_mhz(uuid),
        top_clock_mhz=_top_clock_mhz(uuid),
        throttle_reasons=tuple(name for bit, name in _THROTTLE_REASONS.items() if bits & bit),
        # One of them is this process. Its id cannot be matched: in a container NVML has the host's.
        other_processes=len(processes) - 1 if processes else None,
    )


def clock_mhz(uuid: str) -> int | None:
    return _ask(uuid, lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM))


def watts(uuid: str) -> float | None:
    """The card's power at this instant if NVML has that, or else its mean over the last second."""
    fields = _ask(uuid, lambda nvml, gpu: nvml.nvmlDeviceGetFieldValues(gpu, [_POWER_NOW]))
    if fields and fields[0].nvmlReturn == 0:
        return float(fields[0].value.uiVal) / 1e3
    milliwatts = _ask(uuid, lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu))
    return milliwatts / 1e3 if milliwatts else None


@cache
def driver_version(uuid: str) -> str | None:
    version = _ask(uuid, lambda nvml, _: nvml.nvmlSystemGetDriverVersion())
    return version.decode() if isinstance(version, bytes) else version  # bytes in older packages


@cache
def _top_clock_mhz(uuid: str) -> int | None:
    return _ask(uuid, lambda nvml, gpu: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM))


def _reason_bits(nvml: Any, gpu: Any) -> Any:
    try:
        return nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
    except (AttributeError, nvml.NVMLError):  # drivers before 535 know only the older name
        return nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)


def _ask(uuid: str, question: Callable[[Any, Any], _Reading]) -> _Reading | None:
    if (opened := _open(uuid)) is None:
        return None
    nvml, gpu = opened
    try:
        return question(nvml, gpu)
    except (nvml.NVMLError, AttributeError):  # an older package may lack the function
        return None


@cache
def _open(uuid: str) -> tuple[Any, Any] | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        # By UUID, because NVML's indices need not be CUDA's. Older packages take only bytes.
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid.encode())
    except pynvml.NVMLError:
        return None
