"""Loading buffers.c, which lends CUPTI its record buffers."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from truelap.backends.base import Unavailable

_HERE = Path(__file__).parent


@cache
def library() -> ctypes.CDLL:
    built = next(_HERE.glob("_buffers*.so"), None)
    try:
        loaded = ctypes.CDLL(str(built)) if built else _build()
    except (OSError, subprocess.SubprocessError) as error:
        raise Unavailable(
            f"truelap's small C helper could not be built or loaded ({error})",
            "Install a C compiler (gcc or clang), on Linux.",
        ) from None
    loaded.truelap_buffer_take.restype = ctypes.c_void_p
    return loaded


def _build() -> ctypes.CDLL:
    """For a bare checkout, or an install that was made before there was a compiler."""
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if compiler is None:
        raise OSError("no C compiler was found")
    with tempfile.TemporaryDirectory() as folder:
        target = f"{folder}/_buffers.so"
        command = [compiler, "-O2", "-shared", "-fPIC", str(_HERE / "buffers.c"), "-o", target]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        return ctypes.CDLL(target)
