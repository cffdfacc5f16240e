"""buffers.c, which lends CUPTI its record buffers."""

import ctypes
from functools import cache
from pathlib import Path

from truelap.backends import native


@cache
def library() -> ctypes.CDLL:
    loaded = native.load(Path(__file__).with_suffix(".c"))
    loaded.truelap_buffer_take.restype = ctypes.c_void_p
    return loaded
