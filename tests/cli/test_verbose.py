from pathlib import Path

import pytest

from tests.helpers import run_truelap

pytestmark = pytest.mark.slow

UNREADABLE = """
class Odd(list):
    def __iter__(self): raise OSError("cannot be read")
x = Odd([1])
"""


@pytest.mark.parametrize("words", [["-v", "time"], ["time", "--verbose"]])
def test_the_log_has_each_stage_and_the_traceback_of_a_tolerated_error(words):
    status, out, err = run_truelap(
        *words, "-s", UNREADABLE, "len(x)", "--budget", "10ms", "--no-explain"
    )
    assert (status, "Traceback" in out) == (0, False)
    assert "warming up" in err
    assert "in __iter__" in err.partition("checking whether x changes failed")[2]


def test_a_stage_is_named_with_those_around_it():
    _, _, err = run_truelap("-v", "time", "-P", "n=1,2", "n", "+n", "--budget", "20ms")
    assert "point 2 of 2: n=2: +n: first call" in err


def test_without_the_flag_nothing_is_logged_even_if_the_program_logs_everything():
    setup = f"import logging; logging.basicConfig(level=0){UNREADABLE}"
    status, _, err = run_truelap("time", "-s", setup, "len(x)", "--budget", "10ms", "--no-explain")
    assert (status, err) == (0, "")


def test_an_error_that_ends_the_watching_is_logged_from_the_scripts_process():
    Path("script.py").write_text(
        "import truelap\n"
        "from truelap.watching.journal_writer import JournalWriter\n"
        "with truelap.lap('first'): JournalWriter.book = lambda *_: 1 / 0\n"
    )
    (_, _, quiet), (status, _, logged) = (run_truelap("run", *v, "script.py") for v in ([], ["-v"]))
    assert (status, "watch-failed" in quiet, "Traceback" in quiet) == (0, True, False)
    assert "in end_lap" in logged.partition("watching stopped after an error")[2]
