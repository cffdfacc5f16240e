"""How a budget is shared out. It is an upper limit: quick, quiet calls need little of it."""

import math
from dataclasses import dataclass

from truelap.core.stats.series import INTERVAL_BATCHES, samples_needed
from truelap.measure.host_clock import Samples

_PRECISION = 0.01
_FEWEST_SAMPLES = 20
# For each second of budget: the most samples for noise's sake, the most in all, and those traced.
_SAMPLES_FOR_NOISE = 50
_MOST_SAMPLES = 2000
_TRACED_SAMPLES = 25
# The shortest pass, as a share of the budget. A CPU's speed wanders more slowly than a GPU's.
_SHORTEST_ON_GPU = 0.004
_SHORTEST_ON_CPU = 0.1
_LONGEST_TRACE = 2.0  # seconds; it bounds the memory that records take
_LONGEST_BLOCK = 200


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
        """What is left of the budget. Earlier passes that overran do not eat into it."""
        earlier = min(spent, self.warmup_limit + self.on_gpu * self.device_limit)
        return self.seconds - earlier - pipelined * self.pipelined_limit

    def sample_count(self, pilot: Samples) -> int:
        """Fixed beforehand: stopping once an interval looks narrow would make it too narrow."""
        seconds = max(1.0, self.seconds)
        for_noise = min(samples_needed(pilot.wall, _PRECISION), _SAMPLES_FOR_NOISE * seconds)
        for_length = min(self.shortest_pass / pilot.cost, _MOST_SAMPLES * seconds)
        return math.ceil(max(_FEWEST_SAMPLES, for_noise, for_length))

    @property
    def traced_calls(self) -> int:
        """Device time leaves out the host, and with it most of the noise."""
        return math.ceil(_TRACED_SAMPLES * max(1.0, self.seconds))

    def block_length(self, wall: float) -> int:
        """Calls in a pipelined block."""
        wanted = max(5, self.shortest_pass / INTERVAL_BATCHES / wall)
        affordable = self.pipelined_limit / INTERVAL_BATCHES / wall
        return max(2, int(min(wanted, affordable, _LONGEST_BLOCK)))
