from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from ctypes import byref, c_size_t, c_void_p, create_string_buffer
from pathlib import Path
from types import SimpleNamespace

import pytest

from truelap.backends import native
from truelap.backends.cuda import cupti
from truelap.core.errors import Unavailable


@pytest.fixture
def helper():
    return cupti.buffer_lender()


def request(helper):
    buffer, size = c_void_p(), c_size_t()
    helper.truelap_buffer_requested(byref(buffer), byref(size), byref(c_size_t()))
    return buffer, size


def take_all(helper):
    filled, sizes = c_size_t(), []
    while address := helper.truelap_buffer_take(byref(filled)):
        sizes.append(filled.value)
        helper.truelap_buffer_free(c_void_p(address))
    return sorted(sizes)


def test_each_buffer_from_many_threads_comes_back_once(helper):
    def lend(filled):
        helper.truelap_buffer_completed(None, 0, *request(helper), c_size_t(filled))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lend, range(500)))
    assert take_all(helper) == list(range(500))


def test_buffers_in_use_or_from_another_profiler_are_left_alone(helper):
    lent = request(helper)
    helper.truelap_buffer_completed(None, 0, create_string_buffer(8), c_size_t(8), c_size_t(8))
    assert take_all(helper) == []
    helper.truelap_buffer_completed(None, 0, *lent, c_size_t(3))
    assert take_all(helper) == [3]


def test_a_bare_checkout_builds_the_helper_and_it_declines_beyond_its_limit():
    fresh = native._build(Path(cupti.__file__).with_name("buffers.c"))
    c_size_t.in_dll(fresh, "truelap_buffer_limit").value = 1
    assert [bool(request(fresh)[1].value) for _ in range(2)] == [True, False]


def test_without_a_compiler_the_remedy_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="no C compiler") as caught:
        native.load(tmp_path / "buffers.c")
    assert "Install a C compiler" in caught.value.remedy


@pytest.mark.parametrize(
    ("readable", "status", "refused"),
    [(10, 12, False), (9, 21, False), (5, 21, True), (0, 21, True)],
)
def test_records_behind_an_incomplete_one_are_missed_aloud(
    readable, status, refused, helper, monkeypatch
):
    size = 248  # of a kernel's record; each buffer has ten

    def next_record(buffer, filled, cursor):
        record = cursor._obj
        record.value = record.value + size if record.value else buffer.value
        return status if record.value >= buffer.value + readable * size else 0

    library = SimpleNamespace(cuptiActivityGetNextRecord=next_record)
    monkeypatch.setattr(cupti, "library", lambda: library)
    for _ in range(2):
        helper.truelap_buffer_completed(None, 0, *request(helper), c_size_t(10 * size))
    with pytest.raises(Unavailable, match="incomplete") if refused else nullcontext():
        assert [len(offsets) for _, offsets in cupti.completed_buffers()] == [readable] * 2
    assert take_all(helper) == []
