"""The speed of back-to-back calls in a short burst, and under sustained load."""

from collections import Counter
from statistics import fmean, median_low

from truelap.core.estimate import Estimate, estimate
from truelap.features.timing.result import Load
from truelap.measure.workload import Workload, time_calls
from truelap.system.nvml import Health

_BLOCK = 10e-3  # seconds of calls in a sample: too short for the power cap to lower the clock
_BURSTS = 3  # samples, so that their median ignores one outlier
_REST = 0.3  # seconds before each burst, for the GPU's clock to recover
_BETWEEN_READINGS = 0.1  # seconds between NVML queries, during which the GPU is idle
POWER_SETTLES = 1.0  # seconds that NVML's power can lag the load; earlier readings are too low


def burst_and_sustained(
    workload: Workload, per_call: float, seconds: float, device: str | None
) -> tuple[Load, Load]:
    """Time bursts and sustained load in equal blocks, so that only the GPU's state differs.

    `per_call` is about a call's pipelined time. The second half of `seconds` counts as sustained.
    """
    backend = workload.backend
    calls = max(1, round(_BLOCK / max(per_call, 1e-8))) if workload.back_to_back else 1

    def block() -> float:
        return time_calls(workload, calls)[1] / calls

    def health() -> list[Health]:
        return [backend.health()[device]] if device else []

    times, states = [], []
    for _ in range(_BURSTS):
        backend.sleep(_REST)
        times.append(block())
        states += health()
    burst = _load(estimate(times), states)

    times, states, powers = [], [], []
    began = last_reading = backend.now()
    while (elapsed := backend.now() - began) < seconds or not times:
        time = block()
        if elapsed + time * calls < seconds / 2:
            continue
        times.append(time)
        if device and (not states or backend.now() - last_reading > _BETWEEN_READINGS):
            states += health()
            if backend.now() - began >= POWER_SETTLES and (watts := backend.watts(device)):
                powers.append(watts)
            last_reading = backend.now()
    # What the GPU draws during setup or a cache flush cannot be told from what the calls draw.
    power = fmean(powers) if powers and workload.back_to_back else None
    return burst, _load(estimate(times), states, power)


def _load(time: Estimate, states: list[Health], watts: float | None = None) -> Load:
    clocks = [state.clock_mhz for state in states if state.clock_mhz]
    seen = Counter(reason for state in states for reason in state.throttle_reasons)
    return Load(
        time=time,
        clock_mhz=median_low(clocks) if clocks else None,
        throttle_reasons=tuple(reason for reason in seen if seen[reason] >= len(states) / 2),
        watts=watts,
        joules=watts * time.mean if watts else None,
    )
