"""Finding which line of the user's loop a stack is in."""

import dis
from itertools import pairwise
from types import CodeType, FrameType

from truelap.introspect.control_flow import frames_from
from truelap.introspect.source_lines import LIBRARY, PLUMBING, USER, owner_of
from truelap.watching.journal import OTHER, Place, SourceLine


class Loop:
    """The user's functions that make up the loop: those on the stack when the model is called."""

    def __init__(self) -> None:
        self._for_offsets: dict[CodeType, set[int]] = {}
        self._known: set[tuple[int, int]] = set()
        self._library_calls: set[tuple[int, int]] = set()  # calls that run a library's own loop

    def learn(self, frame: FrameType | None) -> None:
        callee_owner = PLUMBING
        for outer in frames_from(frame):
            site, owner = (id(outer.f_code), outer.f_lasti), owner_of(outer.f_code.co_filename)
            if owner == USER and site not in self._known:
                self._known.add(site)
                for_offsets = _enclosing_for(outer.f_code, outer.f_lasti)
                self._for_offsets.setdefault(outer.f_code, set()).update(for_offsets)
                if callee_owner == LIBRARY and not for_offsets:
                    self._library_calls.add(site)
            callee_owner = callee_owner if owner == PLUMBING else owner

    def place_of(self, frame: FrameType, phase: int = OTHER) -> Place | None:
        inner: SourceLine | None = None
        in_library: SourceLine | None = None
        outermost: SourceLine | None = None
        callee = ""
        for outer in frames_from(frame):
            code = outer.f_code
            owner, line = owner_of(code.co_filename), (code.co_filename, outer.f_lineno or 0)
            if owner == USER and code in self._for_offsets:
                if (id(code), outer.f_lasti) in self._library_calls and (inner or in_library):
                    break  # all of `trainer.fit()` is one line, so name the lines inside it
                iterating = outer.f_lasti in self._for_offsets[code]
                return Place(line, callee, inner or in_library, iterating, phase)
            if owner == USER:
                inner, outermost, callee = inner or line, line, code.co_name
            elif owner == LIBRARY:
                in_library = in_library or line
        known = outermost or in_library
        return known and Place(known, "", inner if inner != known else None, False, phase)


def _enclosing_for(code: CodeType, offset: int) -> range:
    """The offsets of the FOR_ITER instruction of the innermost loop around `offset`, if any."""
    loops = [
        range(instruction.offset, following.offset)
        for instruction, following in pairwise(dis.get_instructions(code))
        if instruction.opname == "FOR_ITER" and instruction.offset <= offset < instruction.argval
    ]
    return loops[-1] if loops else range(0)
