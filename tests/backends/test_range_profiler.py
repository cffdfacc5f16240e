"""The calls of CUPTI's range profiler: against its real headers and library where those need no
GPU, and otherwise against a stand-in. replay.c is the real one.
"""

import ctypes
import subprocess
from contextlib import ExitStack
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    byref,
    c_char_p,
    c_double,
    c_int,
    c_uint64,
    c_void_p,
)
from importlib import metadata

import pytest

from tests.backends.test_cupti import StandIn, library  # noqa: F401
from truelap.backends.cuda import cupti, driver, profiler_api, range_profiler
from truelap.backends.cuda.cupti_session import CuptiSession
from truelap.core.errors import Unavailable
from truelap.trace.counters import REPLAYS, NthLaunch

CONTEXT = driver.Context(0, 0x1000)


class CallbackData(Structure):
    _fields_ = (
        ("callbackSite", c_int),
        ("functionName", c_char_p),
        ("functionParams", c_void_p),
        ("functionReturnValue", c_void_p),
        ("symbolName", c_char_p),
        ("context", c_void_p),
        ("contextUid", c_int),
        ("correlationData", POINTER(c_uint64)),
    )


def installed(name):
    try:
        files = metadata.files("nvidia-cuda-cupti")
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-cupti")
    return next(file.locate() for file in files if file.name.startswith(name))


def header_name(function):
    if function == "RangeProfilerCounterDataImageInitialize":
        return "CUpti_RangeProfiler_CounterDataImage_Initialize_Params"
    owners = "ProfilerHost", "RangeProfiler", "Profiler", "Device"
    owner = next(filter(function.startswith, owners))
    return f"CUpti_{owner.replace('rHost', 'r_Host')}_{function.removeprefix(owner)}_Params"


def test_the_structures_are_those_of_the_headers(tmp_path):
    kinds = {header_name(n): type(profiler_api.parameters(n)) for n in profiler_api.FIELDS}
    claims = [
        f"{header_name(name)}_STRUCT_SIZE >= {profiler_api.parameters(name).structSize}"
        for name in profiler_api.FIELDS
    ]
    for name, kind in (kinds | {"CUpti_CallbackData": CallbackData}).items():
        for field, _ in kind._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(kind, field).offset}")
            claims.append(f"sizeof({name}::{field}) == {getattr(kind, field).size}")
    claims += ["CUPTI_AutoRange == 1", "CUPTI_KernelReplay == 2", "CUPTI_CB_DOMAIN_DRIVER_API == 1"]
    handles = "CUcontext CUstream CUmodule CUgraph CUgraphNode CUgraphExec CUfunction CUevent"
    plain = "CUdevice CUgraphNodeType CUstreamAttrID CUstreamAttrValue"
    (tmp_path / "cuda.h").write_text(
        "".join(f"typedef void *{name};" for name in handles.split())
        + "".join(f"typedef int {name};" for name in plain.split())
    )
    for unused in ("builtin_types.h", "cuda_stdint.h"):
        (tmp_path / unused).write_text("#include <stdint.h>\n#include <stddef.h>")
    headers = "range_profiler", "profiler_host", "target", "callbacks"
    source = [f"#include <cupti_{name}.h>" for name in headers]
    source += [f"static_assert({claim});" for claim in claims]
    include = [f"-I{tmp_path}", f"-I{installed('cupti_target.h').parent}"]
    command = ["c++", "-std=c++17", "-fsyntax-only", *include, "-x", "c++", "-"]
    built = subprocess.run(command, input="\n".join(source), capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, "")


@pytest.fixture
def real_library(monkeypatch):
    loaded = ctypes.CDLL(str(installed("libcupti.so")))
    monkeypatch.setattr(cupti, "library", lambda: loaded)
    return loaded


@pytest.mark.parametrize("name", ["TU104", "GA100", "GA102", "AD102", "GH100", "GB100", "GB202"])
def test_each_chip_has_the_metrics(real_library, name):
    class Passes(Structure):
        _fields_ = tuple((field, c_uint64) for field in ("own", "_", "size", "image", "count"))

    with ExitStack() as cleanup:
        chip = range_profiler.Chip(name.encode(), None, cleanup)
    passes = Passes(ctypes.sizeof(Passes), 0, len(chip.config), ctypes.addressof(chip.config))
    assert real_library.cuptiProfilerHostGetNumOfPasses(byref(passes)) == 0
    assert 1 < passes.count <= REPLAYS
    assert sum("sysmem" in name for name in chip.metrics) == 1
    # One for each type of the sums, or one for all of them; with both they would count twice.
    halves = {name for name in chip.metrics if name.startswith("sm__ops_path_tensor_src_fp16")}
    assert len(halves) == 1 or len(halves) == 2 == sum("_dst_" in each for each in halves)


def test_an_unknown_chip(real_library):
    with pytest.raises(Unavailable, match="does not know the GPU's chip"), ExitStack() as cleanup:
        range_profiler.Chip(b"XY999", None, cleanup)


class Profiler(StandIn):
    """Its image of counters holds two numbers: the ranges in it, and the first one's blocks."""

    def __init__(self):
        super().__init__()
        self.failing, self.steps, self.replayed, self.pending = {}, [], [], []
        self.is_on = self.calls_back = False
        for name in profiler_api.FIELDS:
            kind = POINTER(type(profiler_api.parameters(name)))
            answer = CFUNCTYPE(c_int, c_void_p)(
                lambda at, name=name, kind=kind: self.answer(name, ctypes.cast(at, kind).contents)
            )
            setattr(self, f"cupti{name}", answer)

    def cuptiSubscribe(self, _, callback, argument):
        self.callback = lambda data: callback(argument, 1, 0, byref(data))
        return super().cuptiSubscribe()

    def cuptiEnableDomain(self, on, *_):
        self.calls_back = bool(on)

    def answer(self, name, given):
        self.steps.append(name)
        match name:
            case _ if name in self.failing:
                return self.failing[name]
            case "RangeProfilerGetCounterDataSize":
                given.counterDataSize = 16
            case "RangeProfilerSetConfig" if given.targetNestingLevel < given.minNestingLevel:
                return 1
            case "RangeProfilerSetConfig":
                self.image = (c_uint64 * 2).from_address(given.pCounterDataImage)
            case "RangeProfilerCounterDataImageInitialize":
                ctypes.memset(given.pCounterData, 0, 16)
            case "RangeProfilerStart" | "RangeProfilerStop":
                self.is_on = name.endswith("Start")
            case "RangeProfilerDecodeData":
                self.image[:] = self.image[0] + len(self.pending), self.pending[0]
                self.pending.clear()
            case "RangeProfilerGetCounterDataInfo":
                given.numTotalRanges = c_uint64.from_address(given.pCounterDataImage).value
            case "ProfilerHostEvaluateToGpuValues":
                names = (c_char_p * given.numMetrics).from_address(given.ppMetricNames)
                values = (c_double * given.numMetrics).from_address(given.pMetricValues)
                blocks = c_uint64.from_address(given.pCounterDataImage + 8).value
                values[:] = [blocks * (b"ctas" in metric) for metric in names]
        return 0

    def launch(self, symbol, blocks, function="cuLaunchKernelEx", context=CONTEXT, during=bool):
        data = CallbackData(0, function.encode(), None, None, symbol.encode(), context.handle)
        data.correlationData = ctypes.pointer(c_uint64(77))
        assert self.calls_back
        self.callback(data)
        self.pending += [blocks] * self.is_on
        self.replayed += [blocks] * self.is_on
        during()
        data.callbackSite = 1
        self.callback(data)


@pytest.fixture
def profiler(library, monkeypatch):  # noqa: F811
    stand_in = Profiler()
    monkeypatch.setattr(cupti, "library", lambda: stand_in)
    monkeypatch.setattr(driver, "call", lambda *_: None)
    monkeypatch.setattr(driver, "free_and_total_memory", lambda context: (60e9, 80e9))
    monkeypatch.setattr(range_profiler, "SESSION", CuptiSession())
    range_profiler._available_counters.cache_clear()
    return stand_in


def blocks_read(work, *chosen, seconds=60):
    found = {}
    with range_profiler.replaying(CONTEXT, [NthLaunch(*each) for each in chosen], seconds, found):
        work()
    return {tuple(launch): counters.blocks for launch, counters in found.items()}


def is_released(profiler):
    undone = profiler.steps.count("ProfilerDeInitialize") + len(profiler.failing)
    is_free = range_profiler.SESSION.detach((), 80 << 30) is None
    return bool(undone and is_free and not profiler.calls_back and not profiler.is_on)


def test_only_the_chosen_launches_are_replayed(profiler):
    def work():
        profiler.launch("a", 99, context=driver.Context(1, 0x2000))
        profiler.launch("a", 98, function="cuMemcpyAsync")
        for blocks, symbol in enumerate("abab" + "c" * 1000):
            profiler.launch(symbol, blocks)

    found = blocks_read(work, ("b", 1), ("a", 0), ("a", 1), ("never", 0))
    assert (found, profiler.replayed) == ({("a", 0): 0, ("a", 1): 2, ("b", 1): 3}, [0, 2, 3])
    undone = ["RangeProfilerDisable", "ProfilerHostDeinitialize", "ProfilerDeInitialize"]
    assert (profiler.steps[-3:], is_released(profiler)) == (undone, True)
    assert "cuptiUnsubscribe" in profiler.calls


def test_replays_end_when_their_time_is_spent(profiler):
    chosen = ("a", 0), ("b", 0)
    found = blocks_read(lambda: [profiler.launch(s, 1) for s in "ab"], *chosen, seconds=1e-9)
    assert (list(found), profiler.replayed) == ([("a", 0)], [1])


def test_nothing_is_replayed_in_the_capture_of_a_graph(profiler):
    def work():
        profiler.launch("", 0, function="cuStreamBeginCapture_v2")
        profiler.launch("a", 1)

    assert (blocks_read(work, ("a", 0)), profiler.replayed) == ({}, [])


def test_another_threads_launch_spoils_a_replay(profiler):
    def work():
        profiler.launch("a", 1, during=lambda: profiler.launch("b", 2))

    assert (blocks_read(work, ("a", 0), ("b", 0)), is_released(profiler)) == ({}, True)


@pytest.mark.parametrize(
    ("step", "status", "reason"),
    [
        ("ProfilerInitialize", 35, "refuses them"),
        ("ProfilerGetCounterAvailability", 35, "refuses them"),
        ("RangeProfilerEnable", 26, "another tool"),
        ("RangeProfilerStart", 26, "another tool"),
        ("RangeProfilerDecodeData", 999, "CUPTI failed with 999"),
    ],
)
def test_a_refusal_gives_its_reason_and_leaves_cupti_free(profiler, step, status, reason):
    profiler.failing[step] = status
    with pytest.raises(Unavailable, match=reason):
        blocks_read(lambda: profiler.launch("a", 1), ("a", 0))
    assert is_released(profiler)


def test_an_error_of_the_users_code_passes(profiler):
    with pytest.raises(ZeroDivisionError):
        blocks_read(lambda: 1 / 0, ("a", 0))
    assert is_released(profiler)


@pytest.mark.parametrize("other", [{"subscribed": True}, {"kinds": {10}}])
def test_another_profiler_is_left_alone(profiler, other):
    vars(profiler).update(other)
    with pytest.raises(Unavailable, match="another profiler"):
        blocks_read(bool, ("a", 0))
    assert (profiler.steps, "cuptiUnsubscribe" in profiler.calls) == ([], False)


def test_a_nearly_full_card_is_not_replayed(profiler, monkeypatch):
    monkeypatch.setattr(driver, "free_and_total_memory", lambda context: (20e9, 80e9))
    with pytest.raises(Unavailable, match=r"60.* GB of GPU memory in use, and only 20"):
        blocks_read(bool, ("a", 0))
    assert profiler.steps == []


def test_an_old_cupti(monkeypatch):
    monkeypatch.setattr(cupti, "library", object)
    with pytest.raises(Unavailable, match="has no range profiler"):
        blocks_read(bool, ("a", 0))
