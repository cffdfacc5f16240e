"""What the GPU does in a steady step, from the few steps that were traced."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from truelap.features.training.result import Device, Segment
from truelap.trace.kernel_table import Kernel, demangle, shorten
from truelap.watching.journal import PHASES, UPDATES, GpuStep

Weighted = list[tuple[Sequence[GpuStep], float]]  # groups of traced steps, and their shares


def weighted(traced: Sequence[GpuStep], updating: float, segments: Sequence[Segment]) -> Weighted:
    """Weigh traced steps by their segments, and by `updating`, the share of steps that update.

    A segment in which none was traced goes by those that were traced last before it.
    """
    found, own = Weighted(), list[GpuStep]()
    for segment in segments if traced else ():
        own = [step for step in traced if segment.holds(step.number)] or own or list(traced)
        groups = [[step for step in own if bool(step.sums[UPDATES]) == u] for u in (True, False)]
        parts = zip(groups, (updating, 1 - updating), strict=True) if all(groups) else [(own, 1)]
        share = segment.steps / sum(each.steps for each in segments)
        found += [(group, share * part) for group, part in parts]
    return found


def kernels_of(weighted: Weighted) -> list[Kernel]:
    """The kernels of the mean traced step, the longest first."""
    means = defaultdict[tuple[str, str, str, int], tuple[float, float]](lambda: (0.0, 0.0))
    for group, weight in weighted:
        for kernel in (kernel for entry in group for kernel in entry.kernels):
            (launches, time), part = means[kernel[:4]], weight / len(group)
            means[kernel[:4]] = launches + part * kernel.launches, time + part * kernel.seconds
    kernels = []
    for (kind, symbol, device, stream), (launches, time) in means.items():
        name = demangle(symbol)
        kernels.append(Kernel(shorten(name), round(launches, 6), time, stream, device, kind, name))
    return sorted((kernel for kernel in kernels if kernel.count), key=lambda kernel: -kernel.time)


def device_of(weighted: Weighted, host: dict[str, float]) -> Device | None:
    """The mean traced step. `host` has the phases of the steps that were not traced."""
    if not weighted:
        return None

    def mean(figure: Any) -> float:
        return float(sum(weight * fmean(map(figure, group)) for group, weight in weighted))

    phases = {phase: mean(lambda e, i=i: e.device[i]) for i, phase in enumerate(PHASES)}
    if weighted[0][0][0].busy is None:
        # Where the GPU waits for the host, events also time what recording them has added.
        for i, (phase, span) in enumerate(phases.items()):
            added = max(0.0, mean(lambda entry, i=i: entry.sums[i]) - host[phase])
            phases[phase] = max(span - added, min(span, host[phase]))
        return Device(phases, None)
    return Device(
        phases,
        busy=mean(lambda entry: entry.busy),
        launches=mean(lambda entry: entry.launches),
        waits={phase: mean(lambda e, i=i: e.waits[i]) for i, phase in enumerate(PHASES)},
        exposed=mean(lambda entry: max(0.0, entry.exposed)),
    )


def capped(device: Device, host: dict[str, float], step: float) -> Device:
    """Cap the waits, for the GPU or for other ranks, which can be longer in traced steps."""
    excess = min(device.exposed, max(0.0, (device.busy or 0.0) - step))
    return replace(
        device,
        phases=device.phases | {"communication": max(0.0, device.phases["communication"] - excess)},
        busy=device.busy and device.busy - excess,
        exposed=device.exposed - excess,
        waits={phase: min(time, host[phase]) for phase, time in device.waits.items()},
    )
