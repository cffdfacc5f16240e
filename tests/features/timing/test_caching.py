"""What `bench` says when the timed calls may not be the work."""

import functools
import io

import numpy as np
import pytest

import truelap
from benchmarks.wrong_pairs import replaying
from tests.helpers import codes, words


@pytest.fixture
def slow(cpu):
    return lambda n: (cpu.work(0.05), np.ones(n))[1]


def test_a_cache_is_seen_directly_or_behind_a_function(cpu, slow):
    cached = functools.cache(slow)
    assert "cached-result" in codes(truelap.bench(cached, 3, setup=lambda: cpu.work(1e-3)))
    assert "cached-result" in codes(truelap.bench(lambda: (cpu.work(1e-6), cached(4))[1]))
    assert "cached-result" not in codes(truelap.bench(cached, 3, setup=cached.cache_clear))


def test_one_object_after_a_slow_first_call(cpu, slow):
    replay = replaying(slow, int)
    (finding,) = truelap.bench(lambda: (cpu.work(1e-6), replay(3))[1]).findings
    assert (finding.code, finding.evidence["sign"]) == ("cached-result", "first call")


def test_a_cached_compilation_is_no_cached_result(cpu):
    compiled, out = functools.cache(lambda: (cpu.work(1), np.negative)[1]), np.ones(3)
    for call in (lambda: compiled()(np.ones(3)), lambda: compiled()(np.ones(3), out=out)):
        compiled.cache_clear()
        assert not truelap.bench(lambda call=call: (cpu.work(1e-6), call())[1]).findings


@pytest.mark.parametrize(("flops", "found"), [(1e4, set()), (1e11, {"cached-result"})])
def test_a_rate_that_no_cpu_reaches(cpu, flops, found):
    assert codes(truelap.bench(lambda: cpu.work(1e-6), flops=flops)) == found


def test_a_used_up_stream_and_an_unread_map(cpu):
    stream = io.BytesIO(b"x" * 99)
    assert codes(truelap.bench(lambda f: (cpu.work(1e-4), f.read()), stream)) == {"input-mutated"}
    assert codes(truelap.bench(lambda: cpu.work(1e-4) or map(str, [1]))) == {"lazy-result"}


def test_the_time_that_was_watched_is_stated(cpu):
    timing = truelap.bench(lambda: cpu.work(1e-3), warmup=2)
    assert 2 < timing.span <= cpu.clock[0]
    assert "for a longer drift, set warmup or sustain" in words(timing)
