"""Reading hardware counters. CUPTI replays a launch, and restores the GPU's memory in between."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from ctypes import (
    Structure,
    addressof,
    byref,
    c_char_p,
    c_double,
    c_int,
    c_long,
    c_size_t,
    c_void_p,
    cast,
    create_string_buffer,
)
from functools import cache
from pathlib import Path
from typing import Any

from truelap.backends import native
from truelap.backends.cuda import driver, metrics
from truelap.backends.cuda import profiler_api as api
from truelap.backends.cuda.cupti_session import SESSION
from truelap.backends.cuda.driver import Context, CudaError
from truelap.core.errors import Unavailable
from truelap.core.log import tolerating
from truelap.core.units import amount
from truelap.trace.counters import Counters, NthLaunch

_EACH_KERNEL_A_RANGE, _KERNEL_REPLAY = 1, 2  # cupti_profiler_target.h
_RANGES = 2  # in an image: one for the chosen launch, and one to notice another thread's


class _ProfilerCall(Structure):
    _fields_ = (("function", c_void_p), ("parameters", c_void_p))


class _Choice(Structure):
    _fields_ = (("symbol", c_char_p), ("earlier", c_long), ("image", c_void_p), ("is_read", c_int))


class _ReplayPlan(Structure):
    _fields_ = (
        ("steps", _ProfilerCall * 4),
        ("context", c_void_p),
        ("image", c_void_p),
        ("image_bytes", c_size_t),
        ("choices", c_void_p),
        ("count", c_size_t),
        ("seconds_left", c_double),
        ("status", c_int),
        ("is_busy", c_int),
        ("began", c_double),
    )


class Chip:
    """The metrics that a kind of chip has, and how CUPTI is to collect them. It needs no GPU."""

    def __init__(self, name: bytes, availability: Any, cleanup: ExitStack) -> None:
        self._availability = cast(availability, c_void_p)  # kept, as CUPTI may read it later
        self._host = host = api.call(
            "ProfilerHostInitialize", pChipName=name, pCounterAvailabilityImage=self._availability
        ).pHostObject
        cleanup.callback(_undo, "ProfilerHostDeinitialize", pHostObject=host)
        self.metrics = [*metrics.REQUIRED, *filter(self._has, metrics.OPTIONAL)]
        self.names = (c_char_p * len(self.metrics))(*map(str.encode, self.metrics))
        self._which = {
            "pHostObject": host,
            "ppMetricNames": addressof(self.names),
            "numMetrics": len(self.names),
        }
        api.call("ProfilerHostConfigAddMetrics", **self._which)
        size = api.call("ProfilerHostGetConfigImageSize", pHostObject=host).configImageSize
        self.config = create_string_buffer(size)
        where = {"configImageSize": size, "pConfigImage": addressof(self.config)}
        api.call("ProfilerHostGetConfigImage", pHostObject=host, **where)

    def _has(self, metric: str) -> bool:
        name = "ProfilerHostGetMetricProperties"
        asked = api.parameters(name, pHostObject=self._host, pMetricName=metric.encode())
        return not api.function(name)(byref(asked))

    def counters_in(self, image: Any) -> Counters | None:
        where = {"pCounterDataImage": addressof(image), "counterDataImageSize": len(image)}
        if api.call("RangeProfilerGetCounterDataInfo", **where).numTotalRanges != 1:
            return None
        values = (c_double * len(self.metrics))()
        evaluate = "ProfilerHostEvaluateToGpuValues"
        api.call(evaluate, pMetricValues=addressof(values), **self._which, **where)
        return metrics.counters_from(dict(zip(self.metrics, values, strict=True)))


@contextmanager
def replaying(
    context: Context, chosen: Sequence[NthLaunch], seconds: float, found: dict[NthLaunch, Counters]
) -> Iterator[None]:
    """Replay the block's `chosen` launches until that has taken `seconds`, and fill `found`."""
    api.function("RangeProfilerEnable")  # an old CUPTI is left untouched
    _require_room(context)
    callback = native.load(Path(__file__).with_name("replay.c")).truelap_replay_chosen
    plan = _ReplayPlan()
    with ExitStack() as cleanup:
        calling_back = cleanup.enter_context(SESSION.subscribed(callback, byref(plan)))
        with context:
            context.synchronize()  # after a detach, CUPTI attaches only in a call of the driver
            chip = _chip_of(context, cleanup)
            image, steps = _set_up(context, chip, cleanup)
        images = [create_string_buffer(len(image)) for _ in chosen]
        choices = (_Choice * len(chosen))()
        for choice, launch, own in zip(choices, chosen, images, strict=True):
            choice.symbol, choice.earlier = launch.symbol.encode(), launch.earlier
            choice.image = addressof(own)
        for step, (name, parameters) in zip(plan.steps, steps.items(), strict=True):
            step.function = cast(api.function(name), c_void_p)
            step.parameters = addressof(parameters)
        plan.context, plan.image, plan.image_bytes = context.handle, addressof(image), len(image)
        plan.choices, plan.count, plan.seconds_left = addressof(choices), len(chosen), seconds
        with calling_back():
            try:
                yield
            finally:
                driver.drain([context])
        api.check(plan.status)
        for choice, launch, own in zip(choices, chosen, images, strict=True):
            if choice.is_read and (counters := chip.counters_in(own)):
                found[launch] = counters


def _require_room(context: Context) -> None:
    """With less, CUPTI would copy memory to the host or to disk, for each launch."""
    free, total = driver.free_and_total_memory(context)
    if free < total / 2:
        raise Unavailable(
            f"a replay copies the {amount(total - free, 'B')} of GPU memory in use, "
            f"and only {amount(free, 'B')} is free",
            "Keep half of the GPU's memory free, as with torch.cuda.empty_cache(), or for JAX "
            "with XLA_PYTHON_CLIENT_PREALLOCATE=false.",
        )


def _chip_of(context: Context, cleanup: ExitStack) -> Chip:
    api.call("ProfilerInitialize")
    cleanup.callback(_undo, "ProfilerDeInitialize", context)
    name = api.call("DeviceGetChipName", deviceIndex=context.index).pChipName
    return Chip(name, _available_counters(context), cleanup)


@cache
def _available_counters(context: Context) -> Any:
    """Asking takes 80 ms, which is a sixth of the time that one kernel's counters take."""
    ask = "ProfilerGetCounterAvailability"
    size = api.call(ask, ctx=context.handle).counterAvailabilityImageSize
    image = create_string_buffer(size)
    where = {"counterAvailabilityImageSize": size, "pCounterAvailabilityImage": addressof(image)}
    api.call(ask, ctx=context.handle, **where)
    return image


def _set_up(context: Context, chip: Chip, cleanup: ExitStack) -> tuple[Any, dict[str, Any]]:
    """The image that CUPTI decodes counters into, and the parameters of replay.c's four steps."""
    enabled = api.call("RangeProfilerEnable", ctx=context.handle)
    profiler = {"pRangeProfilerObject": enabled.pRangeProfilerObject}
    cleanup.callback(_undo, "RangeProfilerDisable", context, **profiler)
    size = api.call(
        "RangeProfilerGetCounterDataSize",
        pMetricNames=addressof(chip.names),
        numMetrics=len(chip.names),
        maxNumOfRanges=_RANGES,
        maxNumRangeTreeNodes=_RANGES,
        **profiler,
    ).counterDataSize
    image, clear = create_string_buffer(size), "RangeProfilerCounterDataImageInitialize"
    clearing = api.call(clear, counterDataSize=size, pCounterData=addressof(image), **profiler)
    api.call(
        "RangeProfilerSetConfig",
        configSize=len(chip.config),
        pConfig=addressof(chip.config),
        counterDataImageSize=size,
        pCounterDataImage=addressof(image),
        range=_EACH_KERNEL_A_RANGE,
        replayMode=_KERNEL_REPLAY,
        maxRangesPerPass=_RANGES,
        numNestingLevels=1,
        minNestingLevel=1,
        targetNestingLevel=1,
        **profiler,
    )
    around = "RangeProfilerStart", "RangeProfilerStop", "RangeProfilerDecodeData"
    return image, {name: api.parameters(name, **profiler) for name in around} | {clear: clearing}


def _undo(name: str, context: Context | None = None, **values: Any) -> None:
    with tolerating(f"cupti{name}", Unavailable, CudaError), context or nullcontext():
        api.call(name, **values)
