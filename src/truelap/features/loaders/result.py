"""The result of `tune_loader`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from truelap.results.base import Result


@dataclass(frozen=True)
class Settings:
    """A DataLoader's settings, and torch's number of `threads`."""

    num_workers: int
    prefetch_factor: int | None
    pin_memory: bool
    persistent_workers: bool
    threads: int

    def loader_arguments(self) -> dict[str, Any]:
        """Keyword arguments for DataLoader, without those that need workers if there are none."""
        unused = ["threads"]
        if not self.num_workers:
            unused += ["prefetch_factor", "persistent_workers"]
        return {name: getattr(self, name) for name in _SETTINGS if name not in unused}


_SETTINGS = tuple(Settings.__dataclass_fields__)


@dataclass(frozen=True)
class Trial(Settings):
    """The measurement of one set of settings. Times are seconds a batch; None if it failed."""

    step: float | None = None
    """An epoch's time divided by its batches, so it includes a share of `startup`."""
    wait: float | None = None
    compute: float | None = None
    queued: float | None = None
    """The part of `compute` in which the loop's thread was waiting for a core."""
    startup: float | None = None
    """Seconds from the start of an epoch to its first batch."""
    memory: int | None = None
    """Bytes of the workers' private memory, plus the batches that they hold ready."""
    batches: int = 0
    repeat: bool = False
    """Whether this trial measures one of the best settings a second time."""
    error: str | None = None

    @property
    def settings(self) -> Settings:
        return Settings(*(getattr(self, name) for name in _SETTINGS))


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(Result):
    kind: ClassVar[str] = "loader"
    trials: tuple[Trial, ...]
    """Every trial, in the order in which they ran."""
    own: Settings
    """The loader's settings as the user gave them."""
    winner: Trial | None
    """The last trial of the best settings; None if all settings failed."""
    floor: float | None
    """Seconds a step with one cached batch, which no loader can beat; None without a step."""
    hardware: str
    stages: dict[str, float] = field(default_factory=dict)
    """Seconds for a sample in each stage of the data pipeline."""
    methods: dict[str, str] = field(default_factory=dict)
    batch: float | None = None
    """Seconds for a whole batch in all `stages` together."""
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
        """The best number of threads, for `torch.set_num_threads`."""
        return (self.winner or self.own).threads
