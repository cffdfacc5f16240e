import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import truelap
from tests.helpers import codes
from truelap.backends import devices, pytorch
from truelap.backends.cuda import driver


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("CPU", "cpu"),
        (torch.device("cpu"), "cpu"),
        (" cuda ", "cuda"),
        ("gpu:1", "cuda:1"),
        (1, "cuda:1"),
        ("1", "cuda:1"),
        (torch.device("cuda", 1), "cuda:1"),
        (SimpleNamespace(id=1), "cuda:1"),
        (SimpleNamespace(id=0, platform="cpu"), "cpu"),
    ],
)
def test_spellings(gpu, spelling, name):
    assert devices.resolve(spelling) == name


@given(st.text("cudagp:012- "))
def test_any_text_is_a_device_or_a_value_error(text):
    try:
        name = devices.resolve(text)
    except ValueError:
        return
    assert name in ("cpu", "cuda", "cuda:0", "cuda:1", "cuda:2")


def test_before_2_7_the_build_tells_the_accelerator_and_no_driver_is_asked(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0+cu124")
    monkeypatch.setattr(torch, "accelerator", None, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("it starts the driver"))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    assert (pytorch.has_accelerator(), pytorch.other_accelerator()) == (True, None)
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert pytorch.other_accelerator() == "cuda"
    for available, usable in ((lambda: True, "cuda"), (lambda: False, None)):
        monkeypatch.setattr(torch.cuda, "is_available", available)
        assert pytorch.usable_accelerator() == usable


@pytest.mark.parametrize("holder", ["accelerator", "xpu"])
def test_other_accelerators_are_waited_for_and_have_no_device_time(holder, monkeypatch):
    events = []
    monkeypatch.setattr(driver, "active_contexts", tuple)
    monkeypatch.setattr(pytorch, "built_for", lambda: "xpu")
    functions = {"device_count": lambda: 2, "memory_reserved": int, "synchronize": events.append}
    monkeypatch.setattr(torch, "accelerator", SimpleNamespace(), raising=False)
    for name, function in functions.items():
        monkeypatch.setattr(getattr(torch, holder), name, function, raising=False)
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)

    def call():
        if "call" not in events:
            time.sleep(0.01)  # a slow first call brings further calls, to look for a cache
        events.append("call")

    timing = truelap.bench(call, budget=0.02, device="xpu")
    assert (set(events), events[-1]) == ({"call", 1}, 1)
    assert (timing.device, timing.verdict, timing.hardware) == (None, "unknown", "xpu:1")
    assert "tracing-unavailable" in codes(timing)
