"""The result of `truelap diff` for two profiles."""

from dataclasses import dataclass
from typing import ClassVar

from truelap.results.base import Result


@dataclass(frozen=True)
class Shift:
    """A row's seconds in each profile; None where it is missing."""

    name: str
    old: float | None
    new: float | None

    @property
    def change(self) -> float:
        return (self.new or 0.0) - (self.old or 0.0)


@dataclass(frozen=True, kw_only=True, repr=False)
class ProfileDiff(Result):
    kind: ClassVar[str] = "profile-diff"
    clock: str
    total: Shift
    modules: tuple[Shift, ...]
    """Modules and other parts that changed, the clearest change first. None holds another."""
    operators: tuple[Shift, ...]
    kernels: tuple[Shift, ...]
    drift: float = 1.0
    """The factor by which most modules changed, as they do when a machine is slower or faster."""
    setting: str = ""
