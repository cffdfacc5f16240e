import signal
import threading
import time

import pytest
import torch
from pytest import approx

import truelap


@pytest.mark.slow
def test_calls_that_overlap_multiply_throughput_and_those_that_queue_add_latency():
    lock = threading.Lock()

    def queued():
        with lock:
            time.sleep(0.02)

    free = truelap.bench(time.sleep, 0.02, threads=4, budget=2).threaded
    held = truelap.bench(queued, threads=4, budget=2).threaded
    assert free.throughput > 2 * free.alone
    assert held.throughput < 2 * held.alone
    assert held.latency.mean > 1.3 * free.latency.median
    assert free.latency.median == approx(0.02, rel=0.5)


def test_each_call_gets_its_own_setup():
    def consume(items):
        items.pop()

    timing = truelap.bench(consume, setup=lambda: ([1],), threads=3, budget=0.05)
    assert timing.threaded.count == 3
    assert "3 threads" in str(timing)


def test_threads_have_the_callers_modes():
    seen = set()

    def note():
        modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        seen.add((threading.get_ident(), modes))

    with torch.inference_mode(), torch.autocast("cpu"):
        truelap.bench(note, threads=2, budget=0.05)
    assert [modes for _, modes in seen] == [(True, True)] * 3


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_comes_through_and_leaves_no_thread(kind):
    callers, before, once = [], threading.active_count(), threading.Lock()

    def fn():
        if threading.get_ident() not in callers:
            callers.append(threading.get_ident())
        if len(callers) == 4 and once.acquire(blocking=False):
            if kind is ZeroDivisionError:
                raise kind
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(kind):
        truelap.bench(fn, threads=3, budget=0.2)
    assert threading.active_count() == before
