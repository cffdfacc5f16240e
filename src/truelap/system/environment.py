"""What a saved result records about where it was measured. No host name, user or variables."""

import os
import platform
import sys
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from truelap._version import VERSION

_PACKAGES = ("torch", "triton", "cupy", "jax", "numpy")
FLOAT16_SUMS = "float16 with float16 sums"  # a ceiling of GPUs on which that is faster than float16


@dataclass(frozen=True)
class Ceilings:
    flops: dict[str, float]
    """FLOP/s for each dtype that could be measured, "tf32" among them."""
    memory: float
    """Bytes a second read from or written to the GPU's memory."""
    l2: float
    """Bytes a second for data that stays in the L2 cache."""


def describe(gpus: dict[str, dict[str, Any]]) -> dict[str, Any]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    return {
        "truelap": VERSION,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": cpu_name(),
        "cores": usable_cores(),
        "process": _token(os.getpid()),
        "gpus": gpus,
        "packages": {name: str(version) for name, version in loaded.items() if version},
    }


def hardware(machine: dict[str, Any], in_use: Iterable[str] | None = None) -> str:
    """The names of the GPUs in use (by default all in `machine`), or else the CPU's name."""
    gpus = machine["gpus"]
    names = (gpus[device]["name"] for device in (gpus if in_use is None else in_use))
    return ", ".join(dict.fromkeys(names)) or str(machine["cpu"])


@cache
def _token(pid: int) -> str:
    """A random id that tells one process's results from another's, and reveals nothing else."""
    return uuid.uuid4().hex[:12]


def usable_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@cache
def cpu_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return f"{platform.machine()} CPU"


@cache
def largest_cpu_cache() -> int:
    """The size in bytes of the CPU's largest cache; a generous guess if the system does not say."""
    sizes = []
    with suppress(OSError, ValueError):
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        sizes = [int(file.read_text().strip().removesuffix("K")) << 10 for file in files]
    return max(sizes, default=64 << 20)
