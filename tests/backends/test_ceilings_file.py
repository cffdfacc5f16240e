from types import SimpleNamespace

import numpy as np
import pytest

from truelap.backends.cuda import peak_rates
from truelap.system.environment import FLOAT16_SUMS, Ceilings

CEILINGS = Ceilings({"float32": 6e13}, 4e12, 9e12)


@pytest.mark.parametrize("damage", ["", "[]", '{"flops": {}, "memory": 1, "l2": 1}', "\udcff"])
def test_each_gpu_has_its_own_file_and_a_damaged_one_is_ignored(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    peak_rates.save("a", CEILINGS)
    assert (peak_rates.read_saved("a"), peak_rates.read_saved("b")) == (CEILINGS, None)
    (file,) = (tmp_path / "truelap").iterdir()
    file.write_text(damage, errors="surrogateescape")
    assert peak_rates.read_saved("a") is None


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    peak_rates.save("a", CEILINGS)
    assert peak_rates.read_saved("a") is None


@pytest.mark.parametrize(("gain", "kept"), [(2, True), (1.02, False)])
def test_float16_sums_have_their_own_ceiling_where_they_are_faster(gain, kept, monkeypatch):
    seconds = []

    def multiply(handle, a, b, side, n, k, one, *rest):
        in_float16 = rest[-2] == 64
        assert np.frombuffer(bytes(one._obj), {64: "f2", 70: "f8"}.get(rest[-2], "f4")) == 1
        seconds.append(2 * side**3 / (1e12 * (gain if in_float16 else 1)))

    cublas = SimpleNamespace(
        cublasCreate_v2=lambda _: 0, cublasDestroy_v2=id, cublasGemmEx=multiply
    )
    monkeypatch.setattr(peak_rates.driver, "nvidia_library", lambda name: cublas)
    rates = peak_rates._matmul_rates(0, 1 << 29, lambda launch: launch() or seconds[-1])
    assert rates["float16"] == pytest.approx(1e12)
    assert rates.get(FLOAT16_SUMS) == (pytest.approx(2e12) if kept else None)
