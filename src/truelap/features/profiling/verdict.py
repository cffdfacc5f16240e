"""What limits the speed of a profiled step."""

from truelap.features.profiling.result import Cost, Profile
from truelap.results.verdicts import Bound
from truelap.trace.cells import COMMUNICATION, DATA

BUSY = 0.75  # share of a step in which the GPU works, from which it is what limits the speed
_WAITS = 0.3  # share of the time, from which data or communication is the verdict
_LAUNCH = 1e-4  # seconds of host time for each launch; with more, other host code is the limit


def bound_of_step(profile: Profile) -> Bound:
    """On the host's clock, `profile.verdict` stands unless the step mostly waits."""
    if profile.clock == "host":
        waits = {DATA: Bound.DATA, COMMUNICATION: Bound.COMMUNICATION}
        long = (
            p
            for p in profile.parts
            if p in waits and profile.parts[p].time > _WAITS * profile.total
        )
        return next(map(waits.__getitem__, long), profile.verdict)
    rows, step = list(profile.operators.values()), profile.usual_step
    idle = step * (1 - profile.busy_share)
    if profile.parts.get(COMMUNICATION, Cost()).time > max(_WAITS * step, idle):
        return Bound.COMMUNICATION
    if profile.busy_share >= BUSY:
        matrices = sum(cost.time for cost in profile.matrix_operators)
        copies = sum(cost.time for name, cost in profile.kernels.items() if "host" in name.split())
        if copies > profile.total / 2:
            return Bound.TRANSFER
        return Bound.COMPUTE if matrices > profile.total / 2 else Bound.DEVICE
    if profile.data_wait > idle / 2:
        return Bound.DATA
    host = sum(cost.host for cost in rows)
    # With no waits, the host alone would set the pace.
    if host < BUSY * step and sum(cost.wait for cost in rows) > (step - host) / 2:
        return Bound.SYNC
    launches = sum(cost.calls for cost in profile.kernels.values())
    return Bound.LAUNCH if host < _LAUNCH * launches else Bound.HOST
