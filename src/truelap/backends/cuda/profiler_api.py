"""Calling the functions of CUPTI's profiler, each of which takes one structure of parameters."""

from ctypes import (
    Structure,
    byref,
    c_char_p,
    c_int,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_void_p,
)
from functools import cache
from typing import Any

from truelap.backends.cuda import cupti
from truelap.core.errors import Unavailable

_SIZE, _POINTER = c_size_t, c_void_p
_HOST, _PROFILER = {"pHostObject": _POINTER}, {"pRangeProfilerObject": _POINTER}
_METRICS = {"ppMetricNames": _POINTER, "numMetrics": _SIZE}
_CONFIG = {"configImageSize": _SIZE, "pConfigImage": _POINTER}
# Each function's fields after `structSize` and `pPriv`, as in the headers of CUDA 12.6 to 13.0.
# Later releases add fields at the end, and go by `structSize`.
FIELDS: dict[str, dict[str, Any]] = {
    "ProfilerInitialize": {},
    "ProfilerDeInitialize": {},
    "DeviceGetChipName": {"deviceIndex": _SIZE, "pChipName": c_char_p},
    "ProfilerGetCounterAvailability": {
        "ctx": _POINTER,
        "counterAvailabilityImageSize": _SIZE,
        "pCounterAvailabilityImage": _POINTER,
    },
    "ProfilerHostInitialize": {
        "profilerType": c_int,
        "pChipName": c_char_p,
        "pCounterAvailabilityImage": _POINTER,
        **_HOST,
    },
    "ProfilerHostDeinitialize": _HOST,
    "ProfilerHostGetMetricProperties": {
        **_HOST,
        **dict.fromkeys(("pMetricName", "pDescription", "pHwUnit", "pDimUnit"), c_char_p),
        "metricType": c_int,
    },
    "ProfilerHostConfigAddMetrics": _HOST | _METRICS,
    "ProfilerHostGetConfigImageSize": _HOST | {"configImageSize": _SIZE},
    "ProfilerHostGetConfigImage": _HOST | _CONFIG,
    "ProfilerHostEvaluateToGpuValues": {
        **_HOST,
        "pCounterDataImage": _POINTER,
        "counterDataImageSize": _SIZE,
        "rangeIndex": _SIZE,
        **_METRICS,
        "pMetricValues": _POINTER,
    },
    "RangeProfilerEnable": {"ctx": _POINTER, **_PROFILER},
    "RangeProfilerDisable": _PROFILER,
    "RangeProfilerGetCounterDataSize": {
        **_PROFILER,
        "pMetricNames": _POINTER,
        "numMetrics": _SIZE,
        "maxNumOfRanges": _SIZE,
        "maxNumRangeTreeNodes": c_uint32,
        "counterDataSize": _SIZE,
    },
    "RangeProfilerCounterDataImageInitialize": {
        **_PROFILER,
        "counterDataSize": _SIZE,
        "pCounterData": _POINTER,
    },
    "RangeProfilerSetConfig": {
        **_PROFILER,
        "configSize": _SIZE,
        "pConfig": _POINTER,
        "counterDataImageSize": _SIZE,
        "pCounterDataImage": _POINTER,
        "range": c_int,
        "replayMode": c_int,
        "maxRangesPerPass": _SIZE,
        "numNestingLevels": c_uint16,
        "minNestingLevel": c_uint16,
        "passIndex": _SIZE,
        "targetNestingLevel": c_uint16,
    },
    "RangeProfilerStart": _PROFILER,
    "RangeProfilerStop": {
        **_PROFILER,
        "passIndex": _SIZE,
        "targetNestingLevel": _SIZE,
        "isAllPassSubmitted": c_uint8,
    },
    "RangeProfilerDecodeData": _PROFILER | {"numOfRangeDropped": _SIZE},
    "RangeProfilerGetCounterDataInfo": {
        "pCounterDataImage": _POINTER,
        "counterDataImageSize": _SIZE,
        "numTotalRanges": _SIZE,
    },
}
_ELSEWHERE = "Use another GPU."
_REFUSED = (
    "the driver refuses them to this user",
    "Run as root (in Docker, with --cap-add SYS_ADMIN), or have the driver loaded with "
    "NVreg_RestrictProfilingToAdminUsers=0.",
)
_REASONS = {  # by the results in cupti_result.h
    26: ("another tool is reading them", "Pause it; for DCGM, with `dcgmi profile --pause`."),
    27: ("CUPTI cannot read them on this GPU", _ELSEWHERE),
    33: ("this virtual GPU has none", _ELSEWHERE),
    35: _REFUSED,
    40: _REFUSED,
    46: ("this release of CUPTI does not know the GPU's chip", "Install a later one."),
}


def function(name: str) -> Any:
    try:
        return getattr(cupti.library(), f"cupti{name}")
    except AttributeError:
        raise Unavailable(
            "this release of CUPTI has no range profiler", "Use CUDA 12.6 Update 2 or later."
        ) from None


def parameters(name: str, **values: Any) -> Any:
    kind = _structure(name)
    last = getattr(kind, kind._fields_[-1][0])
    return kind(last.offset + last.size, **values)  # CUPTI's size leaves out the last padding


def call(name: str, **values: Any) -> Any:
    """Returns the parameters, in which CUPTI has set its results."""
    given = parameters(name, **values)
    check(function(name)(byref(given)))
    return given


def check(status: int) -> None:
    if status in _REASONS:
        raise Unavailable(*_REASONS[status])
    cupti.check(status)


@cache
def _structure(name: str) -> Any:
    fields = [("structSize", _SIZE), ("pPriv", _POINTER), *FIELDS[name].items()]
    return type(name, (Structure,), {"_fields_": fields})
