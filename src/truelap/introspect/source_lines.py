"""Whether a source file is the user's or a library's, and how reports show a line of it."""

import linecache
import os
import site
import sysconfig
from functools import cache
from pathlib import Path

from truelap.core.errors import PACKAGE

FRAMEWORKS = {"torch", "cupy", "cupyx", "cupy_backends", "jax", "jaxlib", "triton", "numpy"}
PLUMBING, LIBRARY, USER = range(3)  # plumbing is truelap, the standard library and FRAMEWORKS
_LONGEST_TEXT = 60  # characters of a source line that are shown, so that it fits in a report


@cache
def owner_of(filename: str) -> int:
    path = Path(filename)
    if path.is_relative_to(PACKAGE) or filename.startswith("<frozen"):
        return PLUMBING
    for folder in (*site.getsitepackages(), site.getusersitepackages()):
        if path.is_relative_to(folder):
            return PLUMBING if path.relative_to(folder).parts[0] in FRAMEWORKS else LIBRARY
    return PLUMBING if path.is_relative_to(sysconfig.get_path("stdlib")) else USER


def location(filename: str, number: int) -> str:
    """A line's place, as in `train.py:14`. The folder is left out: saved results hold no paths."""
    return f"{os.path.basename(filename)}:{number}"


def describe(filename: str, number: int) -> str:
    """A line's location, and the start of its text."""
    text = linecache.getline(filename, number).strip()
    text = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
    return location(filename, number) + (f" `{text}`" if text else "")
