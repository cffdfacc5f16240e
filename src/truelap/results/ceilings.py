"""The most that a GPU was seen to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ceilings:
    flops: dict[str, float]
    """FLOP/s for each dtype that could be measured, "tf32" among them."""
    memory: float
    """Bytes a second, read or written."""
    l2: float
    """The same, for data that stays in the L2 cache."""
