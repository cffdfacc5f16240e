"""Having Linux refuse this thread, and all that it starts, any write outside some folders."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# From linux/landlock.h and linux/prctl.h. The calls have these numbers on every processor.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38  # two flags, and an option of prctl
_WRITING = 0b111_1111_1111_0010  # the rights to write, remove, make, move and truncate
_OLDEST = 3  # the version, of Linux 6.2, that first covers moving and truncating


def _call(number: int, *args: bytes | int | None) -> int:
    words = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in (number, *args))
    return int(ctypes.CDLL(None).syscall(*words))


def is_available() -> bool:
    return sys.platform == "linux" and _call(_CREATE_RULESET, None, 0, _ASK_VERSION) >= _OLDEST


def allow_writes_only_in(folders: Iterable[str]) -> bool:
    """Returns whether that now holds. It cannot be undone, and needs no special rights."""
    if not is_available():
        return False
    handled = struct.pack("Q", _WRITING)
    rules = _call(_CREATE_RULESET, handled, len(handled), 0)
    for folder in filter(os.path.isdir, folders):
        opened = os.open(folder, os.O_PATH)
        _call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", _WRITING, opened), 0)
        os.close(opened)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    holds = _call(_RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return holds
