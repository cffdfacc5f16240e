"""The options that the verbs share, checked before anything runs."""

import math
from dataclasses import dataclass
from numbers import Real


@dataclass(frozen=True)
class Options:
    name: str | None = None
    device: object = None
    cache: str = "warm"
    warmup: float | None = None
    budget: float = 1.0

    def __post_init__(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name must be a string, not {self.name!r}")
        if self.cache not in ("warm", "cold"):
            raise ValueError(f"cache must be 'warm' or 'cold', not {self.cache!r}")
        require_time("budget", self.budget, "seconds")
        if self.warmup is not None:
            require_time("warmup", self.warmup, "seconds")


def require_time(option: str, value: object, unit: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number of {unit}, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{option} must be a finite number of {unit}, zero or more, not {value}")
