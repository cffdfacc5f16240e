"""Looking at the stack of another thread, which goes on running."""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import methodcaller
from types import FrameType
from typing import Any


def frame_of(thread: int | None) -> FrameType | None:
    """The frame that a thread is running, from which it is safe to go up by `f_back`.

    Python makes frame objects on demand. Before 3.12 that can start a collection, whose callbacks
    and finalizers let the thread run on and drop the frame, and Python then crashes. So all frames
    are made with the collector off, by iterators alone: no thread can run, or see that it was off.
    """
    was_on, frames = list[bool](), list[FrameType]()
    innermost = map(methodcaller("get", thread), _call_later(sys._current_frames))
    stack = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    actions = chain(
        map(was_on.append, _call_later(gc.isenabled)),
        _call_later(gc.disable),
        map(frames.append, stack),
        starmap(gc.enable, compress([()], was_on)),
    )
    deque(actions, maxlen=0)
    return frames[0] if frames else None


def _call_later(function: Callable[[], Any]) -> Iterator[Any]:
    return starmap(function, [()])
