import csv
import weakref

import numpy as np
import pytest
import torch
from pytest import approx

import truelap


@pytest.mark.slow
def test_every_combination_with_throughput(cpu, tmp_path):
    def make(n, dtype, budget):
        return lambda: cpu.work(n * 1e-4)

    dtypes = [torch.float16, np.float32]
    result = truelap.sweep(make, n=np.array([1, 2]), dtype=dtypes, budget=7, flops=lambda n: 10 * n)
    assert [list(row.params.values()) for row in result.rows] == [
        [n, dtype, 7] for n in (1, 2) for dtype in ("torch.float16", "float32")
    ]
    frame = result.to_pandas()
    assert list(frame["time"]) == approx([1e-4, 1e-4, 2e-4, 2e-4], rel=0.01)
    assert list(frame["throughput"]) == approx([1e5] * 4, rel=0.01)
    result.save(tmp_path / "s.json")
    assert truelap.load(tmp_path / "s.json") == [result]
    result.save(tmp_path / "s.csv")
    with open(tmp_path / "s.csv") as file:
        assert [row["n"] for row in csv.DictReader(file)] == ["1", "1", "2", "2"]


@pytest.mark.slow
def test_a_crossover_and_its_plot(cpu, tmp_path):
    def make(n, kind):
        rate = 1e-6 if kind == "a" else 1e-9
        return {"_linear$": lambda: cpu.work(1e-4 + n * rate), "flat": lambda: cpu.work(4e-4)}

    result = truelap.sweep(make, n=[1000, 10, 100, 10000], kind=["a", "b"])
    (found,) = result.crossovers
    assert (found.before, found.after, found.low, found.high) == ("_linear$", "flat", 100, 1000)
    assert (found.params, found.at) == ({"kind": "a"}, approx(300, rel=0.2))
    for name, start in (("p.png", b"\x89PNG"), ("p.SVG", b"<?xml")):
        result.plot(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(ValueError, match=r"\.png, \.svg"):
        result.plot(tmp_path / "p.pdf")


def test_failures_are_recorded_and_leave_no_memory_held(cpu):
    made = []

    def make(n):
        assert not any(ref() is not None for ref in made)
        data = np.ones(1)
        made.append(weakref.ref(data))
        if n == 2:
            raise MemoryError

        def naive():
            cpu.work(1e-3 * data[0])
            if n == 3:
                raise torch.OutOfMemoryError("CUDA out of memory.\nDetails")

        return {"naive": naive, "lean": lambda: cpu.work(1e-3)}

    rows = truelap.sweep(make, n=range(1, 5)).rows
    assert [(row.name, row.error) for row in rows if not row.time] == [
        ("n=2", "MemoryError"),
        ("naive, n=3", "OutOfMemoryError: CUDA out of memory."),
    ]
    assert len(rows) == 7


def test_ctrl_c_keeps_what_is_done(cpu):
    def fn(n):
        cpu.work(1e-3)
        if n == 3:
            raise KeyboardInterrupt

    result = truelap.sweep(lambda n: lambda: fn(n), n=[1, 2, 3, 4])
    assert (result.interrupted, len(result.rows)) == (True, 2)
    assert str(result).endswith("Interrupted: 2 measured.")


def test_device_time(gpu):
    result = truelap.sweep(lambda t: lambda: gpu.launch(t), t=[1e-5], clock="device")
    assert result.rows[0].time.median == approx(1e-5)


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ({}, "at least one axis"),
        ({"n": []}, "'n' is empty"),
        ({"n": [1, 1]}, "has 1 twice"),
        ({"m": [1]}, "does not fit the axes"),
        ({"n": [1], "flops": "many"}, "flops must be"),
    ],
)
def test_bad_input(axes, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        truelap.sweep(lambda n: int, **axes)
