import pytest

from truelap.backends.cuda import peak_rates
from truelap.system.environment import Ceilings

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
