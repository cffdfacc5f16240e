"""`profile(explain=True)`, for operators that launch kernels on a made-up GPU."""

import time
from contextlib import contextmanager

import pytest
import torch

import truelap
from tests.features.kernels.test_counter_rules import PLANTED
from tests.helpers import ROOT, start_truelap, words
from tests.virtual import VirtualGpu
from truelap.backends import devices
from truelap.backends.pytorch.operators import WorkTally
from truelap.features.profiling import recording
from truelap.trace.model import HostCall, Trace

RESERVED = 576 * 100 * 2048  # the driver's local memory for any kernel


class RecordingGpu(VirtualGpu):
    """Its launches bear the real time of the host, as operators do."""

    now = staticmethod(time.perf_counter)
    local_for_any_kernel = RESERVED

    def launch(self, *args, **shape):
        moment, number = time.perf_counter(), len(self.api_calls) + 1
        self.api_calls.append(HostCall("cudaLaunchKernel", moment, moment, number))
        super().launch(*args, launch=number, **{"local_reserved_bytes": RESERVED} | shape)

    def gpus(self):
        return {"cuda:0": super().gpus()["cuda:0"]}

    @contextmanager
    def record_launches(self, traces):
        self.log, self.api_calls = [], []
        yield
        traces.append(Trace(tuple(self.log), 0, 0, api_calls=tuple(self.api_calls)))


GPU = RecordingGpu()


@torch.library.custom_op("made_up::narrow", mutates_args=())
def narrow(x: torch.Tensor) -> torch.Tensor:
    GPU.launch(3e-3, "shared", blocks=10)
    return x.clone()


@torch.library.custom_op("made_up::wide", mutates_args=())
def wide(x: torch.Tensor) -> torch.Tensor:
    GPU.launch(PLANTED["uncoalesced"].seconds, "shared", blocks=PLANTED["uncoalesced"].blocks)
    return x.clone()


def step(x):
    return wide(wide(narrow(x)))


@pytest.fixture
def recording_gpu(monkeypatch):
    GPU.__init__()
    monkeypatch.setattr(devices, "in_use", lambda device=None: GPU)
    return GPU


def test_one_kernel_has_a_limit_under_each_operator(recording_gpu, tmp_path):
    found = truelap.profile(step, torch.ones(4), explain=True)
    (few,), (many,) = found.limits["made_up::narrow"], found.limits["made_up::wide"]
    assert (few.limit, few.count, few.blocks) == ("few-blocks", 1, 10)
    assert (many.limit, many.count, many.local_bytes) == (None, 2, 0)
    assert few.gain == pytest.approx(found.total / many.time)
    assert "made_up::narrow, shared: 55.9% of the GPU's time launch 10 blocks" in words(found)
    assert words(found).count("Hardware counters") == 1
    found.save(tmp_path / "saved.json")
    assert truelap.load(tmp_path / "saved.json")[0].limits == found.limits


def test_with_counters(recording_gpu):
    recording_gpu.hardware_counters["shared"] = PLANTED["uncoalesced"]
    found = truelap.profile(step, torch.ones(4), explain=True)
    limits = {name: kernels[0].limit for name, kernels in found.limits.items()}
    assert limits == {"made_up::narrow": "few-blocks", "made_up::wide": "uncoalesced"}


def test_local_memory_shows_though_every_kernel_has_some(recording_gpu):
    found = truelap.profile(
        lambda: GPU.launch(1e-3, local_reserved_bytes=3 * RESERVED), explain=True
    )
    (kernel,) = found.limits["k"]
    assert (kernel.limit, kernel.local_bytes) == ("local-memory", 2 * 576)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_an_operator_is_judged_by_its_own_bytes(recording_gpu, monkeypatch):
    def negate(x):
        GPU.launch(2 * x.nbytes / 2.7e12, "at::negate")
        return x.clone()

    monkeypatch.setattr(recording, "WorkTally", lambda on_gpu: WorkTally(on_gpu=False))
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("neg", negate, "CPU")
        found = truelap.profile(torch.neg, torch.ones(1 << 21), explain=True)
    (kernel,) = found.limits["aten::neg"]
    assert (kernel.limit, kernel.evidence["share"]) == ("l2-bandwidth", pytest.approx(0.9))


def test_only_on_request(recording_gpu):
    found = truelap.profile(step, torch.ones(4))
    assert (found.limits, "launch 10 blocks" in words(found)) == ({}, False)


def test_without_a_gpu_it_says_why_there_are_none():
    found = truelap.profile(torch.sin, torch.ones(4), explain=True)
    assert (found.limits, "no kernel was traced on an NVIDIA GPU" in words(found)) == ({}, True)


SCRIPT = """
import torch
from tests.features.profiling.test_operator_limits import GPU, PLANTED, devices, step

devices.in_use = lambda device=None: GPU
GPU.hardware_counters["shared"] = PLANTED["uncoalesced"]
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
for number in range(1000):
    model(step(torch.ones(4))).sum().backward()
    if number % 3 == 2:
        optimizer.step()
"""


@pytest.mark.slow
def test_a_script_that_accumulates_gradients(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    variables = {"PYTHONPATH": str(ROOT)}
    command = "profile", "--explain", "-o", tmp_path / "saved.json", tmp_path / "train.py"
    _, report = start_truelap(*command, env=variables).communicate(timeout=100)
    (kernel,) = truelap.load(tmp_path / "saved.json")[0].limits["made_up::wide"]
    assert (kernel.limit, kernel.count, "uncoalesced access" in report) == ("uncoalesced", 2, True)
