"""Loading truelap's small C helpers, which use neither Python's headers nor CUDA's."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from truelap.core.errors import Unavailable


@cache
def load(source: Path) -> ctypes.CDLL:
    """Load the library that pip built from a C file, or build it now if pip did not."""
    built = next(source.parent.glob(f"_{source.stem}*.so"), None)
    try:
        return ctypes.CDLL(str(built)) if built else _build(source)
    except (OSError, subprocess.SubprocessError) as error:
        raise Unavailable(
            f"truelap's small C helper could not be built or loaded ({error})",
            "Install a C compiler (gcc or clang), on Linux.",
        ) from None


def _build(source: Path) -> ctypes.CDLL:
    """Compile and load a C file, in a bare checkout or an install made without a compiler."""
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if compiler is None:
        raise OSError("no C compiler was found")
    with tempfile.TemporaryDirectory() as folder:
        target = f"{folder}/_{source.stem}.so"
        command = [compiler, "-O2", "-shared", "-fPIC", str(source), "-o", target]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        return ctypes.CDLL(target)
