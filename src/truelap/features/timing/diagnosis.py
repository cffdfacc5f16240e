"""The findings of `bench`, each with its evidence."""

from collections.abc import Iterator, Sequence
from statistics import median

from truelap.core.stats.series import drift
from truelap.core.units import amount, duration, plural, times
from truelap.features.timing.result import Kernel, launches_in
from truelap.features.timing.result_parts import Memory, Roofline
from truelap.features.timing.roofline import impossible
from truelap.measure.gpu_work import Work
from truelap.measure.host_clock import STEADY_WITHIN, Samples
from truelap.measure.sync_lines import Waits
from truelap.measure.warmup import Warmup
from truelap.results.base import Estimate, Finding
from truelap.system.nvml import POWER_CAP, Health

ABOUT_THE_MACHINE = ("throttled", "shared-device", "tracing-unavailable", "busy-thread")
_FEW_SAMPLES = 5
_GROWTH = 2
_SMALLEST_USEFUL_BUDGET = 0.01
_THROTTLED_BELOW = 0.95
_DEVICE_JITTER = 1e-6
_TRACED_WITHIN = 1.1
_LINES_NAMED = 3


def about_inputs(changed: Sequence[str]) -> Iterator[Finding]:
    if changed:
        yield Finding(
            "input-mutated",
            f"The call changes {' and '.join(changed)}, so later calls get other input than the "
            "first.",
            "Make fresh input with setup= (--before-each on the command line). If the call only "
            "writes there, nothing is wrong.",
        )


def about_samples(
    samples: Samples, device: Sequence[float] | None, warmup: Warmup
) -> Iterator[Finding]:
    wall = samples.wall
    if evidence := next(_unsteadiness(samples, device, warmup), None):
        yield Finding(
            "not-steady",
            evidence,
            "Look for state that grows from call to call, and for other load on the machine. If "
            "the code is still warming up, raise warmup or budget.",
        )
    if len(wall) < _FEW_SAMPLES:
        enough = duration(max(30 * samples.cost, _SMALLEST_USEFUL_BUDGET))
        yield Finding(
            "few-samples",
            f"The answer rests on few samples: the budget had room for {len(wall)}.",
            f"Raise budget: an interval needs ten samples, for which {enough} should do.",
        )


def _unsteadiness(
    samples: Samples, device: Sequence[float] | None, warmup: Warmup
) -> Iterator[str]:
    if warmup.endless:
        yield f"The calls were still {' and '.join(warmup.endless)} when the warm-up ended."
    wall, wall_drift = median(samples.wall), samples.own_drift
    if abs(wall_drift) > STEADY_WITHIN:
        yield _drifted("Wall", wall_drift)
    # Steady growth looks ever smaller within one pass, but not from the start of the warm-up.
    if wall_drift > 0 and warmup.times:
        early = median(warmup.times[: len(warmup.times) // 5 + 1])
        if wall > _GROWTH * early:
            yield f"Wall time rose from {duration(early)} in the warm-up, and was still rising."
    if not device:
        return
    busy, device_drift = median(device), drift(device)
    if abs(device_drift) > STEADY_WITHIN and abs(device_drift) * busy > _DEVICE_JITTER:
        yield _drifted("Device", device_drift)
    if busy > (1 + STEADY_WITHIN) * wall:
        yield (
            f"The GPU was busy for {duration(busy)} in one pass, yet a whole call took "
            f"{duration(wall)} in the next."
        )


def _drifted(clock: str, change: float) -> str:
    way = "rose" if change > 0 else "fell"
    return f"{clock} time {way} by {abs(change):.0%} while it was being sampled."


def about_traced_time(
    device: Estimate, pipelined: Estimate, kernels: Sequence[Kernel]
) -> Iterator[Finding]:
    """On one stream calls cannot overlap, so no call's work is longer than its pipelined time."""
    if len({(kernel.device, kernel.stream) for kernel in kernels}) != 1:
        return
    # The mean counts too: a block of calls averages over work that comes only now and then.
    least = min(device.low, device.mean) - _DEVICE_JITTER * launches_in(kernels)
    if least > _TRACED_WITHIN * pipelined.high:
        yield Finding(
            "slower-when-traced",
            f"The GPU was busy for {duration(device.median)} while traced, yet untraced calls back "
            f"to back took {duration(pipelined.median)} each, so device time reads too high.",
            "Go by the pipelined time. Tracing adds code to kernels, which slows a few of them. If "
            "the GPU was still warming up, raise warmup.",
        )


def about_threads(left_threads: bool, gil_wait: float | None) -> Iterator[Finding]:
    if left_threads:
        yield Finding(
            "background-thread",
            "Most calls ended with a new thread running, and the clocks do not wait for it.",
            "If the call starts it, join it inside the call, or return its Future.",
        )
    if gil_wait:
        yield Finding(
            "busy-thread",
            "Another thread keeps Python busy. A call that releases the GIL, as NumPy and PyTorch "
            f"do, waits {duration(gil_wait)} to get it back, and the host's clocks count that.",
            "Pause that thread while you measure, or move its work to another process.",
        )


def about_tracing(reason: str, outcome: str, remedy: str) -> Finding:
    message = f"GPU work could not be traced: {reason}. {outcome}"
    return Finding("tracing-unavailable", message, remedy)


def about_work(work: Work, waiting_lines: Waits) -> Iterator[Finding]:
    if work.untraceable:
        outcome = (
            "Device time comes from events, which add a few microseconds, count the gaps between "
            "kernels and see only the caller's stream."
            if work.busy
            else "Device time was not measured."
        )
        yield about_tracing(str(work.untraceable), outcome, work.untraceable.remedy)
    if work.waits or work.blocked_by_gate:
        yield Finding(
            "synchronizes",
            f"The host waits for the GPU {plural(work.waits, 'time')} inside the call"
            f"{_at(waiting_lines)}."
            if work.waits
            else "The call does not return while the GPU is held back: it waits for the GPU, or "
            "else launches more than the thousand or so kernels that can be queued.",
            "Look for .item(), .cpu(), .to(), nonzero(), printing or branching on a GPU value, "
            "and synchronize(). truelap waits for the GPU itself.",
        )
    if work.unjoined:
        yield Finding(
            "side-stream",
            f"Work on another stream runs for {duration(work.unjoined)} after the caller's stream "
            "has finished. Wall time includes it; timers that use events do not.",
            "If later code reads the result, make the caller's stream wait for the other one "
            "(wait_stream).",
        )


def _at(lines: Waits) -> str:
    if len(lines) < 2:
        return "".join(f", at {' in '.join(line)}" for line in lines)
    most, lead = lines.most_common(_LINES_NAMED), ""
    if len(outer := {line[0] for line in lines}) == 1 and min(map(len, lines)) > 1:
        most, lead = [(line[1:], count) for line, count in most], f", all within {outer.pop()}"
    named = ", ".join(f"{count} at {' in '.join(line)}" for line, count in most)
    rest = len(lines) - len(most)
    return f"{lead}: {named}" + (f", and at {plural(rest, 'other line')}" if rest else "")


def about_memory(memory: Memory) -> Iterator[Finding]:
    if memory.driver_allocations and memory.driver_allocations >= 0.5:
        yield Finding(
            "allocates",
            "A warm call asks the driver for GPU memory "
            f"{plural(memory.driver_allocations, 'time')}, which is far slower than a pool.",
            "Look for empty_cache(), results that pile up, sizes that keep growing, and libraries "
            "that allocate a workspace for each call.",
        )


def about_rates(roofline: Roofline) -> Iterator[Finding]:
    for rate, unit in impossible(roofline):
        yield Finding(
            "above-ceiling",
            f"{amount(rate.per_second, unit)} is {times(rate.share or 0)} this GPU's ceiling "
            f"({rate.ceiling_name}), so the call does less than was counted.",
            "Check flops and nbytes, and look for work that is skipped or cached. `truelap doctor` "
            "measures the ceilings again.",
        )


def about_shared_device(message: str, remedy: str) -> Finding:
    return Finding("shared-device", message, remedy)


def about_health(health: dict[str, Health], mostly_idle: bool) -> Iterator[Finding]:
    for device, state in health.items():
        clock, top = state.clock_mhz, state.top_clock_mhz
        # NVML lags: the power cap of a mostly idle GPU is left over from earlier work.
        reasons = [r for r in state.throttle_reasons if not (mostly_idle and r == POWER_CAP)]
        if reasons and clock and top and clock < _THROTTLED_BELOW * top:
            yield Finding(
                "throttled",
                f"{device} ran at {clock} of {top} MHz ({', '.join(reasons)}).",
                "A short burst will be faster than this. Compare only with runs under like load "
                "and cooling.",
            )
        if state.other_processes:
            yield about_shared_device(
                f"{device} is also held by {plural(state.other_processes, 'other process')}, "
                "whose work would lengthen these times.",
                "Use a GPU that nothing else does; nvidia-smi lists its processes.",
            )
