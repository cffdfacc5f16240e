from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import truelap
from tests.helpers import codes
from truelap.backends import devices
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


def test_other_accelerators_are_waited_for_and_have_no_device_time(monkeypatch):
    events = []
    monkeypatch.setattr(driver, "active_contexts", tuple)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda index: index)
    monkeypatch.setattr(torch.accelerator, "synchronize", events.append)
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)

    timing = truelap.bench(lambda: events.append("call"), budget=0.02, device="xpu")
    assert (set(events), events[-1]) == ({"call", 1}, 1)
    assert (timing.device, timing.verdict, timing.hardware) == (None, "unknown", "xpu:1")
    assert "tracing-unavailable" in codes(timing)
