"""Each GPU's ceilings, kept on disk so that they are measured once."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from truelap.results.ceilings import Ceilings
from truelap.results.codec import decode
from truelap.system.writing import write_whole


def read(key: str) -> Ceilings | None:
    """None if there is no usable file: the ceilings are then measured again."""
    try:
        found: Ceilings = decode(Ceilings, json.loads(_path(key).read_bytes()), "ceilings")
    except (OSError, ValueError, RuntimeError):
        return None
    return found if all([found.memory, found.l2, found.flops, *found.flops.values()]) else None


def write(key: str, ceilings: Ceilings) -> None:
    with suppress(OSError, RuntimeError):  # a read-only home, or none
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(asdict(ceilings)).encode())


def _path(key: str) -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "truelap", f"{key}.json"
    )
