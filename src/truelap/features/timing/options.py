"""The options that `bench`, `compare`, `sweep` and `methods` share, checked before any call."""

from dataclasses import dataclass

from truelap.backends.pytorch.team import require_group
from truelap.core.checks import require_amount, require_count, require_name


@dataclass(frozen=True)
class Options:
    name: str | None = None
    device: object = None
    cache: str = "warm"
    warmup: float | None = None
    budget: float = 1.0
    sustain: float | None = None
    threads: int = 1
    explain: bool = False
    flops: float | None = None
    nbytes: float | None = None
    group: object = None
    items: float | None = None

    def __post_init__(self) -> None:
        require_name(self.name)
        require_group(self.group)
        if self.cache not in ("warm", "cold"):
            raise ValueError(f"cache must be 'warm' or 'cold', not {self.cache!r}")
        require_amount("budget", self.budget, "seconds")
        if self.warmup is not None:
            require_amount("warmup", self.warmup, "seconds")
        if self.sustain is not None:
            require_amount("sustain", self.sustain, "seconds", positive=True)
        require_count("threads", self.threads)
        if self.explain not in (True, False):
            raise TypeError(f"explain must be True or False, not {self.explain!r}")
        if self.flops is not None:
            require_amount("flops", self.flops, "operations")
        if self.nbytes is not None:
            require_amount("nbytes", self.nbytes, "bytes")
        if self.items is not None:
            require_amount("items", self.items, "items")
