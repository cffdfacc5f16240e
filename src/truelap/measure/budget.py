"""How the passes share a budget. It is an upper limit: quick, steady calls need little of it."""

import math
from dataclasses import dataclass
from statistics import median

from truelap.core.stats.series import INTERVAL_BATCHES, samples_needed
from truelap.measure.host_clock import Samples

_PRECISION = 0.01  # relative error of the median to aim for; `compare` calls less than 1% a tie
_FEWEST_SAMPLES = 20  # two for each batch of the confidence interval
_SAMPLES_FOR_NOISE = 50  # the most, for each second of budget, spent on reaching `_PRECISION`
_MOST_SAMPLES = 2000  # for each second of budget, as every sample is kept and saved
_TRACED_SAMPLES = 25  # for each second of budget; device time leaves out the host's noise
_SHORTEST_ON_GPU = 0.004  # share of the budget that a pass lasts at least, to average out noise
_SHORTEST_ON_CPU = 0.1  # the same for CPU code, whose speed wanders more slowly
_LONGEST_TRACE = 2.0  # seconds; it bounds the memory that records take
_ENDS_WITH_ITS_WORK = 0.99  # of wall time in the call itself
_LONGEST_BLOCK = 200  # calls; by then the one wait at a pipelined block's end hardly counts


@dataclass(frozen=True)
class Budget:
    seconds: float
    on_gpu: bool

    @property
    def shortest_pass(self) -> float:
        return self.seconds * (_SHORTEST_ON_GPU if self.on_gpu else _SHORTEST_ON_CPU)

    @property
    def warmup_limit(self) -> float:
        return 0.25 * self.seconds

    @property
    def device_limit(self) -> float:
        return min(0.2 * self.seconds, _LONGEST_TRACE)

    @property
    def pipelined_limit(self) -> float:
        return 0.2 * self.seconds

    def wall_limit(self, spent: float, pipelined: bool) -> float:
        """Seconds left for the wall pass. Earlier passes that overran do not shorten it."""
        earlier = min(spent, self.warmup_limit + (self.device_limit if self.on_gpu else 0))
        return self.seconds - earlier - (self.pipelined_limit if pipelined else 0)

    def sample_count(self, pilot: Samples) -> int:
        """The count is fixed first: stopping once an interval looks narrow makes it too narrow."""
        seconds = max(1.0, self.seconds)
        for_noise = min(samples_needed(pilot.wall, _PRECISION), _SAMPLES_FOR_NOISE * seconds)
        for_length = min(self.shortest_pass / pilot.cost, _MOST_SAMPLES * seconds)
        return math.ceil(max(_FEWEST_SAMPLES, for_noise, for_length))

    @property
    def traced_calls(self) -> int:
        return math.ceil(_TRACED_SAMPLES * max(1.0, self.seconds))

    def is_wasted_on_blocks(self, samples: Samples) -> bool:
        """Whether calls are longer than the budget, and end with their work, so none overlap."""
        wall = median(samples.wall)
        return wall > self.seconds and median(samples.host) > _ENDS_WITH_ITS_WORK * wall

    def block_length(self, wall: float) -> int:
        """How many calls to put in a pipelined block, if one alone takes `wall` seconds."""
        wanted = max(5, self.shortest_pass / INTERVAL_BATCHES / wall)
        affordable = self.pipelined_limit / INTERVAL_BATCHES / wall
        return max(2, int(min(wanted, affordable, _LONGEST_BLOCK)))
