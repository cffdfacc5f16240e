import gc
import os
import signal
from contextlib import nullcontext

import pytest
from hypothesis import settings

from tests.virtual import VirtualGpu, VirtualHost
from truelap.backends import devices
from truelap.backends.cuda import driver

# Tests run side by side, and threads that spin for a busy core make PyTorch many times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A job that a script starts with `&` ignores Ctrl-C, and so would its child processes.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _short_garbage_collections():
    """With every framework loaded, a full one takes most of a second, more than any margin."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def gpu(monkeypatch):
    virtual = VirtualGpu()
    monkeypatch.setattr(devices, "in_use", lambda d=None: virtual.host() if d == "cpu" else virtual)
    monkeypatch.setattr(driver, "start", lambda: 2)
    monkeypatch.setattr(devices, "made_current", nullcontext)  # a real PyTorch has no such GPUs
    return virtual


@pytest.fixture
def cpu(monkeypatch):
    virtual = VirtualHost()
    monkeypatch.setattr(devices, "in_use", lambda device: virtual)
    return virtual
