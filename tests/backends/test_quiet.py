"""A native call that must not meet another thread's, with a C stand-in for both."""

import ctypes
import threading
import time
from contextlib import contextmanager

import pytest

from truelap.backends import native
from truelap.backends.cuda import quiet

SOURCE = """
#include <time.h>
#include <unistd.h>
_Atomic int inside, entered, stop;

void launch(void) {
    inside++, entered++;
    for (clock_t until = clock() + CLOCKS_PER_SEC / 100; clock() < until;) {}
    inside--;
}

int subscribe(void **handle, void *callback) { return *handle = callback, 5; }
int unsubscribe(void *handle) { return handle == launch ? 6 : 7; }

void never_rest(void) { for (entered++; !stop;) {} }

/* How many launches were under way, or began, in so many milliseconds. */
int attach(int milliseconds) {
    int before = entered, under_way = inside;
    usleep(1000 * milliseconds);
    return under_way + entered - before;
}
"""


@pytest.fixture
def library(tmp_path):
    (tmp_path / "driver.c").write_text(SOURCE)
    return native.load(tmp_path / "driver.c")


@contextmanager
def two_threads_calling(library, function):
    stop, entered = (ctypes.c_int.in_dll(library, name) for name in ("stop", "entered"))

    def repeat():
        while not stop.value:
            function()

    threads = [threading.Thread(target=repeat) for _ in range(2)]
    for thread in threads:
        thread.start()
    while entered.value < 2:
        time.sleep(1e-3)
    try:
        yield
    finally:
        stop.value = 1
        for thread in threads:
            thread.join()


def test_other_threads_end_their_calls_and_begin_no_more(library):
    with two_threads_calling(library, library.launch):
        assert library.attach(200) > 0
        assert (
            quiet.run(*[quiet.NativeCall(library.attach, (20,), checked=True)] * 3, timeout=2) == 0
        )


def test_a_thread_that_never_rests_only_delays_the_call(library):
    with two_threads_calling(library, library.never_rest):
        began = time.monotonic()
        assert (
            quiet.run(quiet.NativeCall(ctypes.CDLL(None).abs, (-7,), checked=True), timeout=0.05)
            == 7
        )
        assert time.monotonic() - began >= 0.05


def test_a_call_sees_what_the_last_one_wrote_and_a_checked_failure_ends_the_run(library):
    handle = ctypes.c_void_p()
    status = quiet.run(
        quiet.NativeCall(library.subscribe, (ctypes.byref(handle), library.launch, None)),
        quiet.NativeCall(library.unsubscribe, (handle,), checked=True),
        quiet.NativeCall(library.launch),
    )
    assert (status, ctypes.c_int.in_dll(library, "entered").value) == (6, 0)
