"""What Triton has compiled for a kernel, read from its private caches."""

from typing import Any


def compiled_ptx(value: Any) -> str:
    """The PTX of every variant of a Triton kernel that has run; empty for any other value."""
    while type(value).__module__.startswith("triton.") and hasattr(value, "fn"):
        # Since Triton 3.2 each device's kernels come first in a tuple.
        caches = [own[0] for own in getattr(value, "device_caches", {}).values()]
        if caches := caches or list(getattr(value, "cache", {}).values()):
            kernels = (k for own in caches if isinstance(own, dict) for k in own.values())
            if ptx := "\n".join(getattr(k, "asm", {}).get("ptx", "") for k in kernels):
                return ptx
        value = value.fn  # inside an autotuner or a heuristic
    return ""
