"""The result of `compare`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from truelap.core.estimate import CLOCKS, Estimate
from truelap.core.units import Word
from truelap.features.timing.result import Timing
from truelap.results.base import Result
from truelap.results.verdicts import Speed


class OutputsCheck(Word):
    AGREE = "agree"
    DIFFER = "differ"
    PARTLY_CHECKED = "partly checked"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Judgement:
    """A candidate against the first one, on one clock."""

    time: Estimate
    """The candidate's own time in each round."""
    ratio: Estimate
    """`time` over the first candidate's, in each round. `mean` is the ratio of their means."""
    verdict: Speed


@dataclass(frozen=True)
class Candidate(Judgement):
    name: str
    clocks: dict[str, Judgement]
    """The time, ratio and verdict on each clock that had rounds."""
    order_effect: float | None
    """The ratio when it ran after the first candidate, over the ratio when it ran before."""
    outputs_differ: bool
    timing: Timing
    """A short `bench` of this candidate alone."""
    host_pace: float | None = None
    """Seconds that a fixed Python loop took between the turns; None if calls mostly slept."""
    lower_precision: str | None = None
    """The lower precision, such as "bfloat16", if the outputs differ only by its rounding."""
    replays: bool = False
    """Whether its timed calls skipped the work, and handed back a stored result."""

    @property
    def is_wrong(self) -> bool:
        """Whether its time is that of other work than the first candidate's."""
        return self.replays or (self.outputs_differ and not self.lower_precision)

    def paired_timing(self) -> Timing:
        """`timing`, with the times from the rounds on each clock that had some."""
        times: dict[str, Any] = {c: self.clocks[c].time for c in CLOCKS if c in self.clocks}
        return replace(self.timing, host_pace=self.host_pace, **times)


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Result):
    kind: ClassVar[str] = "compare"
    candidates: tuple[Candidate, ...]
    clock: str
    band: float
    methods: dict[str, str]
    """Why this "clock", why the rounds came to a "stop", and how "outputs" were checked."""
    outputs: OutputsCheck = OutputsCheck.NOT_CHECKED

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.candidates) < 2:
            raise ValueError("a comparison has at least two candidates")

    @property
    def ok(self) -> bool:
        return not any(each.outputs_differ or each.replays for each in self.candidates)

    def __iter__(self) -> Iterator[str]:
        return (candidate.name for candidate in self.candidates)

    def __getitem__(self, name: str) -> Candidate:
        for candidate in self.candidates:
            if candidate.name == name:
                return candidate
        raise KeyError(f"there is no candidate {name!r}, only {', '.join(map(repr, self))}")
