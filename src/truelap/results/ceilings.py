"""A GPU's ceilings: the highest rates that truelap has measured it to reach."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ceilings:
    flops: dict[str, float]
    """FLOP/s for each dtype that could be measured, "tf32" among them."""
    memory: float
    """Bytes a second read from or written to the GPU's memory."""
    l2: float
    """Bytes a second for data that stays in the L2 cache."""
