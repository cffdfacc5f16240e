"""`bench` on real code and the real clock, with wide margins."""

import asyncio
import random
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import truelap
from tests.helpers import codes, run_python

quick = partial(truelap.bench, budget=0.02)


def test_a_sleep():
    timing = truelap.bench(time.sleep, 0.01, budget=0.3)
    assert 0.01 <= timing.wall.low <= timing.wall.median < 0.1
    assert timing.wall == timing.host
    assert timing.pipelined.median >= 0.01
    assert (timing.kind, timing.name, timing.device) == ("bench", "sleep", None)


def test_cold_cache_on_the_cpu():
    assert quick(np.sum, np.ones(10), cache="cold").cache == "cold"


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: {"parts": [1, f]}])
def test_returned_futures_are_waited_for(wrap):
    with ThreadPoolExecutor(1) as pool:
        timing = truelap.bench(lambda: wrap(pool.submit(time.sleep, 0.01)), budget=0.1)
    assert timing.wall.median >= 0.01


def test_futures_that_are_not_the_calls_result_are_left_alone():
    never = Future()
    assert quick(lambda f: SimpleNamespace(service=f), never).wall.median < 0.01


def test_a_thread_left_running_is_reported():
    done = threading.Event()
    try:
        timing = truelap.bench(
            lambda: (threading.Thread(target=done.wait).start(), time.sleep(0.005)), budget=0.4
        )
    finally:
        done.set()
    assert "background-thread" in codes(timing)


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.slow
def test_a_thread_that_keeps_python_busy_is_reported(busy):
    script = f"""
import threading, time, truelap
def spin():
    while True:
        pass
idle = threading.Event().wait
threading.Thread(target=spin if {busy} else idle, daemon=True).start()
if not {busy}:  # a coarse timer or a stalled host is late too, through no fault of the thread
    time.sleep = lambda seconds, sleep=time.sleep: sleep(seconds + 4e-3)
naps = dict(a=lambda: time.sleep(1e-3), b=lambda: time.sleep(2e-3))
found = truelap.bench(naps["a"], budget=0.05), truelap.compare(naps, budget=0.1)
print([[f.code for f in result.findings].count("busy-thread") for result in found])
"""
    assert run_python(script, OPENBLAS_NUM_THREADS="1").strip() == str([int(busy)] * 2)


@pytest.mark.parametrize(
    ("fn", "make"),
    [
        (list.sort, lambda: [3, 1, 2]),
        (list.sort, lambda: random.Random(0).sample(range(50_000), 50_000)),
        (list.reverse, lambda: [1, 2]),
        (lambda d: d["a"][0].sort(), lambda: {"a": ([2, 1],)}),
        (lambda s: s.add(1), set),
        (sum, lambda: iter(range(9))),
        (sum, lambda: (i for i in range(9))),
        (deque.rotate, lambda: deque("abc")),
        (bytearray.reverse, lambda: bytearray(b"ab")),
        (np.ndarray.sort, lambda: np.arange(500_000)[::-1].copy()),
        (lambda a: a.fill(2), lambda: np.ones((4, 4))[:, 1]),
        (torch.relu_, lambda: -torch.ones(4)),
        (lambda t: t.numpy().sort(), lambda: -torch.arange(9.0)),
        (torch.inference_mode()(torch.neg_), torch.inference_mode()(lambda: torch.ones(4))),
    ],
)
def test_changed_input_is_reported_unless_setup_makes_it_afresh(fn, make):
    finding = next(f for f in quick(fn, make()).findings if f.code == "input-mutated")
    assert "argument 1" in finding.message
    assert "setup=" in finding.remedy
    assert "input-mutated" not in codes(quick(fn, setup=lambda: (make(),)))


def test_input_bound_into_the_callable_is_watched():
    assert "input-mutated" in codes(quick([2, 1].sort))
    assert "input-mutated" in codes(quick(partial(list.sort, [2, 1])))


def test_unusual_input_that_stays_the_same_is_not_reported():
    cycle = []
    cycle.append(cycle)
    inputs = [float("nan"), cycle, np.array(1.0), np.array([]), np.array([None]), iter("a"), object]
    inputs += [torch.eye(3).to_sparse(), torch.empty(0), torch.ones(2, device="meta")]
    inputs += [torch.ones(1).expand(10**12), np.broadcast_to(1.0, 10**12), torch.tensor(1.0)]
    assert "input-mutated" not in codes(quick(lambda *_: None, *inputs))
    into = partial(np.negative, out=np.zeros(3))
    assert "input-mutated" not in codes(quick(into, np.ones(3)))
    weight = torch.ones(3, requires_grad=True)
    assert "input-mutated" not in codes(quick(lambda w: w.sum().backward(), weight))


@pytest.mark.parametrize("timer", [quick, partial(truelap.do_bench, warmup=1, rep=1)])
@pytest.mark.parametrize("fails", [False, True])
def test_random_state_threads_and_flags_are_kept(timer, fails):
    def draw():
        return random.random(), np.random.randn(), torch.rand(1).item()

    def state_after(action):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(7)
        action()
        return draw(), torch.get_num_threads(), torch.is_grad_enabled()

    def measure():
        if not fails:
            return timer(draw)
        with pytest.raises(ZeroDivisionError):
            return timer(lambda: (draw(), 1 / 0))

    assert state_after(measure) == state_after(lambda: None)


async def coroutine():
    await asyncio.sleep(0)


def generator():
    yield


class Awaitable:
    async def __call__(self):
        pass


@pytest.mark.parametrize(
    ("fn", "options", "error", "words"),
    [
        (torch.ones(1), {}, TypeError, "must be callable"),
        ("x + 1", {}, TypeError, "must be callable"),
        (coroutine, {}, TypeError, "coroutine function"),
        (partial(coroutine), {}, TypeError, "coroutine function"),
        (Awaitable(), {}, TypeError, "coroutine function"),
        (lambda: coroutine(), {}, TypeError, "returns a coroutine"),
        (generator, {}, TypeError, "generator function"),
        (lambda: (x for x in "a"), {}, TypeError, "returns a generator"),
        (int, {"budget": -1}, ValueError, "budget must be .* zero or more, not -1"),
        (int, {"budget": float("nan")}, ValueError, "budget"),
        (int, {"budget": float("inf")}, ValueError, "budget"),
        (int, {"budget": "1s"}, TypeError, "number of seconds"),
        (int, {"warmup": True}, TypeError, "warmup"),
        (int, {"cache": "hot"}, ValueError, "'warm' or 'cold'"),
        (int, {"name": 3}, TypeError, "name"),
        (int, {"device": "cuda:99"}, ValueError, "no device 'cuda:99' here, only cpu"),
        (int, {"device": "tpu"}, ValueError, "no device 'tpu'"),
        (int, {"device": "cuda:x"}, ValueError, "should look like"),
        (int, {"setup": "x = 1"}, TypeError, "setup must be callable"),
        (int, {"setup": list}, TypeError, "as a tuple"),
    ],
)
def test_bad_input_gets_one_sentence(fn, options, error, words):
    with pytest.raises(error, match=words) as caught:
        truelap.bench(fn, **options)
    assert "\n" not in str(caught.value)
    assert ". " not in str(caught.value)


def test_setup_may_only_reset_but_not_compete_with_args():
    seen = set()
    quick(seen.add, 5, setup=seen.clear)
    assert seen == {5}
    with pytest.raises(TypeError, match="give them once"):
        quick(int, 5, setup=lambda: (6,))


@pytest.mark.slow
def test_jax_is_waited_for_wherever_its_result_goes():
    pytest.importorskip("jax")
    run_python(
        """
        import time, types, jax, truelap

        # Work that JAX dispatches asynchronously, and that cannot take under 20 ms.
        def slow(x):
            time.sleep(0.02)
            return x
        step = jax.jit(lambda x: jax.pure_callback(slow, x[0, 0], (x @ x)[0, 0]))
        square = jax.jit(lambda x: x @ x)

        class Slotted:
            __slots__ = ("y",)
            def __init__(self, y):
                self.y = y

        x = jax.numpy.ones((800, 800))
        for wrap in (lambda y: y, lambda y: {1: y, "a": 2}, lambda y: types.SimpleNamespace(y=[y]),
                     Slotted, lambda y: None):
            assert truelap.bench(lambda: wrap(step(x)), budget=0.1).wall.median >= 0.02
            timing = truelap.bench(lambda: wrap(square(x)), budget=0.2)
            # A billion operations: no CPU here does them in 200 µs.
            assert min(timing.wall.samples) > 200e-6 and timing.verdict == "cpu", timing

        # A first call that is held up until its dropped work is done shows no sign of it.
        def held_up_once():
            first = [True]
            def call():
                y = square(x)
                if first and first.pop():
                    y.block_until_ready()
            return call
        assert truelap.bench(held_up_once(), budget=0.2).wall.low > 200e-6
        assert truelap.do_bench(held_up_once(), return_mode="min") > 0.2

        # Searching a result is neither timed nor thrown by what it holds.
        big, cycle = [types.SimpleNamespace() for _ in range(200_000)], []
        cycle.append(cycle)
        tiny = jax.numpy.ones((1, 1))
        timing = truelap.bench(lambda _: (square(tiny), big, cycle), cycle)
        assert min(timing.wall.samples) < 2e-3, timing
        for _ in range(5):
            truelap.bench(lambda: {0: square(tiny), "loss": 1.0}, budget=0.3)
        assert "batches" in truelap.bench(lambda: None, budget=0.1).methods["wall"]
        """,
        JAX_PLATFORMS="cpu",
    )
