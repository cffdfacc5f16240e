"""`profile`: where the time and memory of a call go."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from truelap.backends import devices, pytorch
from truelap.backends.pytorch.landmarks import is_out_of_memory
from truelap.core.checks import name_of, require_plain_callable
from truelap.core.collector import without_full_collections
from truelap.core.errors import first_line
from truelap.core.estimate import Estimate, estimate
from truelap.core.log import log, progress
from truelap.features.correctness.program_state import ProgramState
from truelap.features.kernels import replays
from truelap.features.profiling import failure, operator_limits
from truelap.features.profiling.analysis import conclude
from truelap.features.profiling.model_names import ModelNames
from truelap.features.profiling.peak import MemoryWatch
from truelap.features.profiling.recording import (
    CountedSteps,
    TimedSteps,
    counting_steps,
    timing_steps,
)
from truelap.features.profiling.result import Profile
from truelap.features.timing.options import Options
from truelap.measure.workload import (
    Setup,
    Workload,
    first_call,
    on_idle_devices,
    random_state_kept,
    time_calls,
)

_MOST_WARM_UPS = 5  # calls that may still compile, or take more memory
_UNDISTURBED = 0.15  # seconds of calls to time, if there are at least `_FEWEST` and not too many
_FEWEST, _MOST = 3, 200  # such calls
# Seconds. A GPU's times hardly vary, so one call does; but a shorter call gets a second, since the
# first pays some milliseconds of host time for instrumenting code and kernels.
_SHORT = 0.04
_LONG = 1.0  # seconds; a longer call is timed and profiled only once
_PROFILED, _MOST_PROFILED = 1.0, 9  # seconds and calls to profile on a CPU, whose times vary more


def profile(
    fn: Callable[..., object],
    /,
    *args: Any,
    setup: Setup | None = None,
    name: str | None = None,
    explain: bool = False,
) -> Profile:
    """Give the time and memory of `fn(*args)` to its modules, operators and lines.

    `fn` is a PyTorch module, or any callable such as a training step. It is called several times.
    Afterwards its arguments, parameters and gradients have the values that they had before.

    Args:
        setup: Runs before every call, outside the profile, as in `bench`.
        name: For reports; by default the callable's own.
        explain: Also say what limits each operator's kernels.
    """
    return run(Workload(fn, args, setup), Options(name=name, explain=explain))


def run(workload: Workload, options: Options) -> Profile:
    """Of the options, only `name`, `device` and `explain` count."""
    name = name_of(workload.fn) if options.name is None else options.name
    require_plain_callable(workload.fn, "fn")
    if workload.setup is not None:
        require_plain_callable(workload.setup, "setup")
    if not pytorch.loaded():
        raise ValueError(
            "profile needs code that uses PyTorch; bench shows the kernels of any code"
        )
    workload = replace(workload, device=devices.resolve(options.device))
    names = ModelNames((workload.fn, workload.args))
    with random_state_kept(), devices.made_current(workload.device), without_full_collections():
        before = failure.bytes_in_use() or 0
        other = failure.other_bytes(before, names) if before else 0
        state = ProgramState({name: (workload.fn, workload.args)}, keeps_all_that_trains=True)
        copies = (failure.bytes_in_use() or 0) - before

        def own_bytes() -> int:
            return copies + state.replaced_gradient_bytes()

        try:
            return _profiled(workload, name, names, own_bytes, options.explain)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return failure.failed_profile(name, error, names, other, own_bytes())
        finally:
            state.restore_unless_faulted()


def _profiled(
    workload: Workload, name: str, names: ModelNames, own_bytes: Callable[[], int], explain: bool
) -> Profile:
    progress("first call")
    workload = on_idle_devices(first_call(on_idle_devices(workload))[0])
    try:
        progress("undisturbed calls")
        step, gpu = _undisturbed(workload), failure.current_gpu()
        progress("profiling")
        on_gpu = None if gpu is None else MemoryWatch(names, gpu, own_bytes())
        timed = _timed(workload, step.median, names, on_gpu)
        if not any(trace.activities for trace in timed.traces) and not timed.missing.get("device"):
            timed.memory = None  # the call leaves the GPU alone
        progress("FLOPs and saved tensors")
        last = operator_limits.last_steps(timed, 1, workload.backend) if explain else None
        has_limits = bool(last and not last.why_no_limits)
        counted = _counted(workload, timed, names, has_limits)
        if last and has_limits:
            replays.read_in_a_call(workload, last.replayed)
        return conclude(name, step, (timed, counted), names, workload.backend, to_explain=last)
    finally:
        if explain:
            workload.backend.detach()
        workload.backend.close()


def _undisturbed(workload: Workload) -> Estimate:
    """The time of a call. Ranks must all make the same calls, so they do not go by the clock."""
    backend, in_step = workload.backend, pytorch.rank_and_size() is not None
    for _ in range(_MOST_WARM_UPS):
        counters, (_, seconds) = backend.counters(), time_calls(workload)
        if backend.counters() == counters and not in_step:
            break
    if seconds > _LONG and not in_step:
        return estimate([seconds])
    count = _FEWEST if in_step else int(min(max(_UNDISTURBED / seconds, _FEWEST), _MOST))
    return estimate([time_calls(workload)[1] for _ in range(count)])


def _timed(
    workload: Workload, step: float, names: ModelNames, memory: MemoryWatch | None
) -> TimedSteps:
    in_step = pytorch.rank_and_size() is not None
    count = int(min(max(_PROFILED / step, _FEWEST), _MOST_PROFILED))
    count = 2 if in_step else count if not memory else 2 if step < _SHORT else 1
    with timing_steps(workload.backend, names, memory) as timed:
        for done in range(count):
            if done and not in_step and (step > _LONG or not timed.has_room):
                break
            args = workload.prepare()
            timed.begin_step()
            result = workload.fn(*args)
            timed.end_step()
            workload.finish(result, 0.0)
            del result
    return timed


def _counted(
    workload: Workload, timed: TimedSteps, names: ModelNames, for_limits: bool
) -> CountedSteps | str:
    args, memory = workload.prepare(), None if timed.memory else MemoryWatch(names, None)
    try:
        with counting_steps(
            timed, names, memory, workload.backend if for_limits else None
        ) as counted:
            result = workload.fn(*args)
    except Exception as error:  # the code works; only counting it fails
        log("counting PyTorch's operators failed", error)
        return f"counting PyTorch's operators failed ({first_line(error)})"
    workload.finish(result, 0.0)
    return counted
