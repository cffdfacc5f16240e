import atexit
import operator
import os
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from truelap.system.children import Child, ChildLost, ChildRaised, alive, call_in_child
from truelap.system.process_tree import is_running


def working(state, seconds):
    for _ in range(round(seconds / 0.05)):
        time.sleep(0.05)
        alive()
    return state


def leaving_a_note(path):
    atexit.register(Path(path).touch)


@pytest.mark.parametrize("fork_within", [None, nullcontext], ids=["new", "forked"])
def test_a_child_keeps_its_state_between_calls_and_ends_with_the_block(fork_within):
    with Child(list, fork_within=fork_within) as child:
        for call in ((list.append, 7), (operator.add, [8])):
            child.send(*call)
            answer = child.answer(60)
    assert (answer, is_running(child.pid)) == ([7, 8], False)


def test_each_way_of_failing_has_its_own_error():
    with pytest.raises(ChildRaised, match="ValueError: invalid literal") as raised:
        call_in_child(partial(int, "x"), 60)
    assert raised.value.refusal.startswith("invalid literal")
    with pytest.raises(ChildLost, match="SIGABRT"):
        call_in_child(os.abort, 60)
    with pytest.raises(TimeoutError):
        call_in_child(partial(time.sleep, 60), 0.2)


@pytest.mark.slow
def test_signs_of_life_put_the_timeout_off():
    with Child(int, pause=60) as child:
        child.send(partial(working, seconds=0))
        child.answer(60)
        child.send(working, 5)
        assert (child.answer(3), child.paused > 0) == (0, True)


@pytest.mark.slow
def test_a_child_can_be_left_to_exit_by_itself(tmp_path):
    call_in_child(partial(leaving_a_note, tmp_path / "note"), 60, to_exit=60)
    assert (tmp_path / "note").exists()
