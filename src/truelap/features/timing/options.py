"""The options that the verbs share, checked before anything runs."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from truelap.backends.pytorch.team import require_group
from truelap.features.timing.result import CLOCKS

_LARGEST_COUNT = 1024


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


def require_name(name: object) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")


def require_amount(option: str, value: object, unit: str, positive: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number of {unit}, not {value!r}")
    if not 0 <= float(value) < math.inf or (positive and value == 0):
        least = "more than zero" if positive else "zero or more"
        raise ValueError(f"{option} must be a finite number of {unit}, {least}, not {value}")


def require_count(option: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{option} must be a whole number, not {value!r}")
    if not 1 <= int(value) <= _LARGEST_COUNT:
        raise ValueError(f"{option} must be from 1 to {_LARGEST_COUNT}, not {value}")


def require_share(option: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number such as 0.01, not {value!r}")
    if not 0 <= float(value) < 1:
        raise ValueError(f"{option} must be a share from 0 to 1, such as 0.01 for 1%, not {value}")


def require_clock(clock: object) -> None:
    if clock is not None and clock not in CLOCKS:
        raise ValueError(f"clock must be one of {', '.join(CLOCKS)}, not {clock!r}")
