"""The result of `optimize`. Saved as JSON, it is the plan that `truelap run --apply` takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from truelap.core.estimate import Estimate
from truelap.results.base import Result


@dataclass(frozen=True)
class RemedyTrial:
    """One version that was tried."""

    remedies: tuple[str, ...]
    speedup: float | None
    """Over the original, from one run of each. None if it did not run."""
    ok: bool
    """Whether it ran and passed the checks."""
    reason: str
    """Why it failed, or what it passed."""
    step: float | None = None


@dataclass(frozen=True)
class Retiming:
    """The best version against the original, in pairs of new processes after the search."""

    speedup: Estimate
    before: Estimate
    after: Estimate
    memory_before: int | None = None
    """The most bytes at a time: in PyTorch's pool on a GPU, or of the whole process on a CPU."""
    memory_after: int | None = None

    @property
    def is_clear(self) -> bool:
        return self.speedup.low > 1


@dataclass(frozen=True)
class Advice:
    """Something in the original that only an edit can mend."""

    cause: str
    edit: str
    gain: float
    """The largest speed-up of the original that removing the cause could give."""
    place: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Optimization(Result):
    """The fastest version of a program that passed the checks."""

    kind: ClassVar[str] = "optimize"
    remedies: tuple[str, ...]
    """Their names. Empty if nothing helped."""
    speedup: Estimate
    """Measured afresh after the search; exactly 1 without remedies."""
    code: str
    """The lines to paste."""
    trials: tuple[RemedyTrial, ...]
    hardware: str
    unit: str
    """What the times are of: a "call", a "step" or a "token"."""
    step: float | None = None
    """The original's seconds, which the trials are set against; None if it was not measured."""
    retiming: Retiming | None = None
    compiling: float = 0.0
    """The seconds that the remedies spend on compiling, once."""
    checked: str = ""
    """What was compared with the original."""
    trains: bool = False
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each remedy that does not apply was left out."""
    unreached: tuple[str, ...] = ()
    """The remedies that apply, but for which there was no time."""
    advice: tuple[Advice, ...] = ()
    models: tuple[str, ...] = ()
    """The classes of the models that were checked. A plan changes no others."""
    of_script: bool = False
    guarded: bool = False
    """Whether Linux itself kept the trials from changing files, whatever wrote to them."""
    out_of_budget: bool = False
    interrupted: bool = False

    @property
    def fn(self) -> Callable[..., Any]:
        """The callable with the remedies; the given one itself if nothing helped."""
        if "fn" not in vars(self):
            raise AttributeError(
                "only what truelap.optimize has just returned has a callable; for a saved plan, "
                "use truelap.apply(plan, fn) or `truelap run --apply`"
            )
        faster: Callable[..., Any] = vars(self)["fn"]
        return faster

    @property
    def repaid_after(self) -> int | None:
        """The steps after which compiling is repaid; None if nothing compiles."""
        if not (self.remedies and self.compiling and self.step and self.speedup.median > 1):
            return None
        before = self.retiming.before.median if self.retiming else self.step
        return math.ceil(min(1e15, self.compiling / (before - before / self.speedup.median or 1)))
