"""Naming the line of the user's loop that a stack is in."""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FrameType

from truelap.measure.places import LIBRARY, USER, owner_of
from truelap.watching.journal import Line, Place


class Loop:
    """The frames from which the model is called."""

    def __init__(self) -> None:
        self._for_offsets: dict[CodeType, set[int]] = {}
        self._known: set[tuple[int, int]] = set()

    def learn(self, frame: FrameType | None) -> None:
        for outer in _frames(frame):
            site = id(outer.f_code), outer.f_lasti
            if site not in self._known and owner_of(outer.f_code.co_filename) == USER:
                self._known.add(site)
                found = self._for_offsets.setdefault(outer.f_code, set())
                found.update(_enclosing_for(outer.f_code, outer.f_lasti))

    def place_of(self, frame: FrameType) -> Place | None:
        inner: Line | None = None
        in_library: Line | None = None
        outermost: Line | None = None
        callee = ""
        for outer in _frames(frame):
            code = outer.f_code
            owner, line = owner_of(code.co_filename), (code.co_filename, outer.f_lineno or 0)
            if owner == USER and code in self._for_offsets:
                return Place(
                    line, callee, inner or in_library, outer.f_lasti in self._for_offsets[code]
                )
            if owner == USER:
                inner, outermost, callee = inner or line, line, code.co_name
            elif owner == LIBRARY:
                in_library = in_library or line
        known = outermost or in_library
        return known and Place(known, "", inner if inner != known else None, False)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _enclosing_for(code: CodeType, offset: int) -> range:
    """The bytes of the instruction that feeds the innermost `for` around another, if any."""
    loops = [
        range(instruction.offset, following.offset)
        for instruction, following in pairwise(dis.get_instructions(code))
        if instruction.opname == "FOR_ITER" and instruction.offset <= offset < instruction.argval
    ]
    return loops[-1] if loops else range(0)
