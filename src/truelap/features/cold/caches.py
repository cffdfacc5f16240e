"""Throwaway compile caches, so that a cold start never writes to the user's own."""

import getpass
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
_LARGEST_TO_COPY = 1 << 20  # bytes; larger files are compiled code, never edited, so links will do


def redirect(folder: Path, empty: bool) -> dict[str, str]:
    """Environment variables that point each cache into `folder`: at a copy, or an `empty` one."""
    moved = {}
    for variable, usual in _usual_places().items():
        if not (source := os.environ.get(variable) or usual):
            continue
        moved[variable] = str(folder / variable)
        if not empty:
            with suppress(OSError):  # what is missing or unreadable is no use to the user either
                shutil.copytree(Path(source).expanduser(), moved[variable], copy_function=_copy)
        os.makedirs(moved[variable], exist_ok=True)
    # Unless told otherwise, Inductor keeps Triton's cache inside its own.
    if "TRITON_CACHE_DIR" not in os.environ:
        moved["TRITON_HOME"] = str(folder)
        os.makedirs(folder / ".triton", exist_ok=True)
        os.rename(moved.pop("TRITON_CACHE_DIR"), triton_cache(moved))
    # C++ extensions record their folder's path, so a copy would only be built again.
    if empty:
        moved["TORCH_EXTENSIONS_DIR"] = str(folder / "extensions")
    return moved


def triton_cache(variables: Mapping[str, str]) -> str:
    """Where Triton keeps its cache under these environment variables, without TRITON_CACHE_DIR."""
    return os.path.join(variables.get("TRITON_HOME", os.path.expanduser("~")), ".triton", "cache")


def _usual_places() -> dict[str, str | None]:
    home, user = os.path.expanduser("~"), f"uid_{getattr(os, 'getuid', str)()}"
    with suppress(KeyError, OSError):
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    cache_home = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    return {
        INDUCTOR: f"{tempfile.gettempdir()}/torchinductor_{user}",
        "TRITON_CACHE_DIR": triton_cache(os.environ),
        "CUDA_CACHE_PATH": f"{home}/.nv/ComputeCache",
        "CUPY_CACHE_DIR": f"{home}/.cupy/kernel_cache",
        "PYTORCH_KERNEL_CACHE_PATH": f"{cache_home}/torch/kernels",
        "JAX_COMPILATION_CACHE_DIR": None,  # it has none unless asked to
    }


def _copy(source: str, target: str) -> None:
    if os.path.getsize(source) > _LARGEST_TO_COPY:
        with suppress(OSError):
            return os.link(source, target)
    shutil.copy2(source, target)
    return None
