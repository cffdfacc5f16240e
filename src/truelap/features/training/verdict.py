"""What bounds a program's step, and the largest speed-up that removing it could give."""

from truelap.features.training.result import Device
from truelap.results.verdicts import Bound

_BUSY = 0.85  # of a step; a GPU that is busy for this much leaves little to gain on the host
_DATA_BOUND = 0.2  # of a step; a loader that runs in parallel and is waited for this long bounds it
_MOSTLY_WAITING = 0.3  # of a step; a host that waits less for the GPU is not sync-bound
_QUEUED = 1.2  # times the host's time in the model; a longer GPU time shows that work queues up
_UNKNOWN = Bound.UNKNOWN, None
MODEL = ("forward", "backward", "optimizer")


def causes(phases: dict[str, float], device: Device | None) -> dict[Bound, float]:
    """The host's time that speaks for each verdict, without waits for the GPU except for copies."""
    waits = device.waits if device else {}
    own = {phase: max(0.0, time - waits.get(phase, 0.0)) for phase, time in phases.items()}
    copying = min(waits.get("transfer", 0.0), device.phases.get("transfer", 0.0)) if device else 0
    return {
        Bound.DATA: own["data"],
        Bound.TRANSFER: own["transfer"] + copying,
        Bound.LAUNCH if device else Bound.COMPUTE: sum(own[phase] for phase in MODEL),
        Bound.COMMUNICATION: own["communication"],
        Bound.HOST: own["other"],
    }


def judge(
    step: float, phases: dict[str, float], device: Device | None, loads_ahead: bool, untimed: bool
) -> tuple[Bound, float | None]:
    """The verdict and its gain. `untimed` says that there is an accelerator, but no `device`."""
    if not step:
        return Bound.UNKNOWN, None
    host = causes(phases, device)
    verdict = max(host, key=host.__getitem__)
    if loads_ahead and host[Bound.DATA] >= _DATA_BOUND * step:
        verdict = Bound.DATA  # the loop waits for a parallel loader only if that is the slower
    if untimed:  # any phase but data may be a wait for the accelerator
        return (verdict, _gain(step, step - host[verdict])) if verdict == Bound.DATA else _UNKNOWN
    if device is None:
        rest = step - host[verdict]
        return verdict, None if verdict == Bound.COMPUTE and rest <= 0 else _gain(step, rest)
    if device.busy is None:
        return _judge_by_events(step, phases, device, verdict, host[verdict])
    return _judge_by_trace(step, phases, device, verdict, host[verdict])


def _judge_by_trace(
    step: float, phases: dict[str, float], device: Device, verdict: Bound, cost: float
) -> tuple[Bound, float | None]:
    busy, copying = min(step, device.busy or 0.0), device.phases["transfer"]
    if busy >= _BUSY * step or (busy - copying > 2 * cost and busy > step / 2):
        if device.exposed > busy / 2:
            return Bound.COMMUNICATION, _gain(step, step - device.exposed)
        if copying > busy / 2:
            return Bound.TRANSFER, _gain(step, step - copying)
        if busy >= _BUSY * step:
            return Bound.DEVICE, _gain(step, busy)
    waiting = sum(device.waits.values()) - min(device.waits["transfer"], copying)
    if waiting > max(cost, _MOSTLY_WAITING * step):
        return Bound.SYNC, _gain(step, max(busy, sum(phases.values()) - waiting))
    floor = busy - copying if verdict == Bound.TRANSFER else busy
    return verdict, _gain(step, max(floor, step - cost))


def _judge_by_events(
    step: float, phases: dict[str, float], device: Device, verdict: Bound, cost: float
) -> tuple[Bound, float | None]:
    at_most = sum(device.phases[phase] for phase in (*MODEL, "transfer", "communication"))
    if at_most >= _BUSY * step:
        queued = at_most > _QUEUED * sum(phases[phase] for phase in MODEL)
        return (Bound.DEVICE, None) if queued else _UNKNOWN
    if verdict == Bound.DATA and device.phases["data"] > cost / 2:
        return verdict, _gain(step, step - cost)
    return _UNKNOWN


def _gain(step: float, floor: float) -> float | None:
    return step / floor if floor > 0 else None
