from functools import partial

import pytest
import torch

from tests.virtual import VirtualGpu, VirtualProbe
from truelap.introspect.vitals import Vitals, VitalsReader
from truelap.watching import recorder, session
from truelap.watching.gpu import follower as following


@pytest.fixture
def clock(monkeypatch):
    """Real PyTorch on a virtual clock: only what a test plants takes time."""
    virtual = VirtualGpu()
    monkeypatch.setattr(session, "Recorder", partial(recorder.Recorder, now=virtual.now))
    monkeypatch.setattr(session.probe, "find", lambda index: None)
    monkeypatch.setattr(session.training_loop, "has_accelerator", lambda: True)
    monkeypatch.setattr(session.LineSampler, "_sample", lambda self, seconds: None)
    # The real host's memory and load have nothing to do with the virtual times.
    monkeypatch.setattr(VitalsReader, "read", lambda _, done, now, gpu: Vitals(done, now, *[0] * 6))
    return virtual


@pytest.fixture
def probe(clock, monkeypatch):
    virtual = VirtualProbe(clock)
    monkeypatch.setattr(session.probe, "find", lambda index: virtual)
    monkeypatch.setattr(recorder.pytorch, "devices_of", lambda *_: [torch.device("cuda:0")])
    catch_up = following.Follower.catch_up
    monkeypatch.setattr(following.Follower, "catch_up", lambda self: clock.wait() or catch_up(self))
    return virtual


@pytest.fixture
def ms(clock):
    return lambda milliseconds: partial(clock.work, milliseconds / 1e3)
