"""What bounds a program's run, and the largest speed-up that removing it could give."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from truelap.features.training.result import RECURRING, Device, Run, RunCause
from truelap.results.verdicts import Bound

_BUSY = 0.85  # of a step; a GPU that is busy for this much leaves little to gain on the host
_DATA_BOUND = 0.2  # of a step; a loader that runs in parallel and is waited for this long bounds it
_MOSTLY_WAITING = 0.3  # of a step; a host that waits less for the GPU is not sync-bound
_QUEUED = 1.2  # times the host's time in the model; a longer GPU time shows that work queues up
_UNKNOWN = Bound.UNKNOWN, None
MODEL = ("forward", "backward", "optimizer")
CAUSE_OF = {"data": Bound.DATA, "transfer": Bound.TRANSFER, "other": Bound.HOST}
CAUSE_OF |= {"communication": Bound.COMMUNICATION} | dict.fromkeys(MODEL, Bound.COMPUTE)
_WORTH_LISTING = 0.02  # of the run; smaller causes are left out
_MUCH = 0.25  # of a cause's time; with this much in one group of steps, the group is named


class Ledger(NamedTuple):
    """A run's time, with each second in one place."""

    phases: dict[str, float]  # the host's seconds in a steady step
    loads_ahead: bool  # whether batches are loaded beside the step
    untimed: bool  # whether there is an accelerator, whose time is not known
    overheads: Mapping[str, float] = {}  # a steady step's seconds by finding, not in `phases`
    outside: Mapping[str, Mapping[str, float]] = {}  # further seconds, by `Aside` and by cause

    def total(self, run: Run) -> float:
        steady = run.warm_steps * (run.step.mean if run.step else 0.0)
        return steady + sum(sum(causes.values()) for causes in self.outside.values())


def causes_of(run: Run) -> tuple[RunCause, ...]:
    """A run's causes. A file that has none saved is judged by its steady step and its groups."""
    device = run.device
    tables = [run.phases, *([device.phases] if device else [])]
    tables += [device.waits] if device and device.busy is not None else []
    if run.causes or not run.step or any(CAUSE_OF.keys() - table.keys() for table in tables):
        return run.causes
    outside: dict[str, dict[str, float]] = {}
    for name in (name for name in run.apart if name in RECURRING):
        cause = CAUSE_OF.get(run.apart[name].phase or "", Bound.COMPUTE)
        outside[name] = {cause: max(0.0, run.excess(name, run.step.mean))}
    untimed = run.device is None and run.verdict == Bound.UNKNOWN
    return ranked(run, Ledger(run.phases, bool(run.workers), untimed, {}, outside))


def ranked(run: Run, ledger: Ledger) -> tuple[RunCause, ...]:
    """The causes over the whole run, led by the one with most to gain."""
    step, steps, total = run.step.mean if run.step else 0.0, run.warm_steps, ledger.total(run)
    verdict, costs, wins = _in_a_step(step, run.device, ledger)
    # The steady step's verdict has rules of its own, so no other cause of that step outranks it.
    lead = max((wins[name] for name in wins if name not in ledger.overheads), default=0.0)
    lead = max(lead * steps, (1 - _BUSY) * total * (verdict in (Bound.DEVICE, Bound.UNKNOWN)))
    outside = defaultdict[str, dict[str, float]](dict)
    for group, by_cause in ledger.outside.items():
        for name, time in by_cause.items():
            if not ledger.untimed or name not in (Bound.HOST, Bound.COMPUTE, Bound.TRANSFER):
                outside[name][group] = time
    found = []
    for name in {**costs, **outside}:
        more = sum(outside[name].values())
        time, win = costs.get(name, 0.0) * steps + more, wins.get(name, 0.0) * steps + more
        if name == Bound.DEVICE:  # it could also work through the stalls
            win += sum(sum(own.values()) for of, own in outside.items() if of != Bound.COMPUTE)
        main = max(outside[name], key=outside[name].__getitem__, default=None)
        cause = RunCause(
            name=name,
            verdict=name if isinstance(name, Bound) else Bound.HOST,
            time=time,
            share=min(1.0, time / total) if total else 0.0,
            gain=_gain(total, total - win) if name in wins or more else None,
            outside=main if main and outside[name][main] > _MUCH * time else None,
        )
        found.append((lead + more if name == verdict else win, name == verdict, win, cause))
    first = max(found, key=lambda entry: entry[:2])[3]
    found.sort(key=lambda entry: -(entry[3].time if entry[3].name == Bound.DEVICE else entry[2]))
    return first, *(c for *_, c in found if c is not first and c.share >= _WORTH_LISTING)


def _in_a_step(
    step: float, device: Device | None, ledger: Ledger
) -> tuple[Bound, dict[str, float], dict[str, float]]:
    """A steady step's verdict, its causes' seconds, and the seconds that each could win."""
    verdict, gain = judge(step, ledger.phases, device, ledger.loads_ahead, ledger.untimed)
    host = on_host(ledger.phases, device)
    costs: dict[str, float] = {verdict: host.get(verdict, 0.0), **ledger.overheads}
    if not ledger.untimed and (device is None or device.busy is not None):
        costs.update(host.items())
    idle = step - min(step, device.busy or 0.0) if device else step
    wins = {name: min(time, idle) for name, time in costs.items() if name != verdict}
    if gain:
        wins[verdict] = step - step / gain
    elif verdict in host:  # nothing would be left of the step
        wins[verdict] = step
    if device:
        on_gpu = {
            Bound.DEVICE: min(step, device.busy or step * (verdict == Bound.DEVICE)),
            Bound.SYNC: sum(device.waits.values()),
            Bound.TRANSFER: device.phases["transfer"],
            Bound.COMMUNICATION: device.exposed,
        }
        for name in {verdict, Bound.DEVICE} & on_gpu.keys():
            costs[name] = max(costs.get(name, 0.0), on_gpu[name])
    return verdict, costs, wins


def on_host(phases: dict[str, float], device: Device | None) -> dict[Bound, float]:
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
    host = on_host(phases, device)
    verdict = max(host, key=host.__getitem__)
    # A faster model would only wait longer for a parallel loader, so only more waste outranks it.
    waste = max(time for name, time in host.items() if name != Bound.COMPUTE)
    waste = min(waste, step - host[Bound.DATA] - (device.busy or step if device else 0.0))
    if loads_ahead and host[Bound.DATA] >= max(_DATA_BOUND * step, waste):
        verdict = Bound.DATA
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
