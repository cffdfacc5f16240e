"""The result of `tune_loader`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from truelap.results.base import Result


@dataclass(frozen=True)
class Settings:
    num_workers: int
    prefetch_factor: int | None
    pin_memory: bool
    persistent_workers: bool
    threads: int

    def loader_arguments(self) -> dict[str, Any]:
        """Without those that a DataLoader refuses or ignores when it has no workers."""
        unused = ["threads"] + ["prefetch_factor", "persistent_workers"] * (not self.num_workers)
        return {name: getattr(self, name) for name in _SETTINGS if name not in unused}


_SETTINGS = tuple(Settings.__dataclass_fields__)


@dataclass(frozen=True)
class Trial(Settings):
    """One setting, tried. Times are seconds for a batch, and None if it failed."""

    step: float | None = None
    """A batch's share of an epoch, its start included."""
    wait: float | None = None
    compute: float | None = None
    queued: float | None = None
    """The part of `compute` in which the loop's thread was waiting for a core."""
    startup: float | None = None
    """From starting an epoch to its first batch."""
    memory: int | None = None
    """Bytes of the workers' own, and of the batches that they hold ready."""
    batches: int = 0
    repeat: bool = False
    """Whether it measures a finalist again."""
    error: str | None = None

    @property
    def settings(self) -> Settings:
        return Settings(*(getattr(self, name) for name in _SETTINGS))


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(Result):
    kind: ClassVar[str] = "loader"
    trials: tuple[Trial, ...]
    """In the order tried."""
    own: Settings
    """The loader's, as it was given."""
    winner: Trial | None
    """As it was measured last. None if every trial failed."""
    floor: float | None
    """The step with one cached batch, which no loader can beat; None without a step."""
    hardware: str
    stages: dict[str, float] = field(default_factory=dict)
    """Seconds for a sample in each stage of the data pipeline."""
    methods: dict[str, str] = field(default_factory=dict)
    batch: float | None = None
    """Seconds for a whole batch in those stages."""
    out_of_budget: bool = False
    """Whether the budget ended the search early, so that `winner` may not be the best."""

    @property
    def ok(self) -> bool:
        return self.winner is not None

    @property
    def best(self) -> dict[str, Any]:
        """Keyword arguments for DataLoader; the loader's own if every trial failed."""
        return (self.winner or self.own).loader_arguments()

    @property
    def threads(self) -> int:
        """For `torch.set_num_threads`."""
        return (self.winner or self.own).threads
