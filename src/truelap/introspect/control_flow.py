"""Whether running code can come back to a place at which it has been, as it can in a loop."""

import dis
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from truelap.introspect.source_lines import USER, owner_of

Position = Mapping[CodeType, int]  # the offset that each function on a stack is at

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# How the names begin of the instructions that the next one never follows.
_NEVER_FALL_THROUGH = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD"),
)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def position_of(frame: FrameType) -> Position:
    return {each.f_code: each.f_lasti for each in frames_from(frame)}


def can_return_to(position: Position, frame: FrameType) -> bool:
    """Whether a loop on the stack of `frame` leads back to `position`.

    What runs the user's code, such as a notebook or pytest, has loops too. They do not count.
    """
    in_users_code = False
    for each in frames_from(frame):
        if (code := each.f_code) in position:
            is_users = owner_of(code.co_filename) == USER
            if in_users_code and not is_users:
                break
            offsets, leading = _leading_to(code, position[code])
            if _instruction_at(offsets, each.f_lasti) in leading:
                return True
            in_users_code = is_users
    return False


def _instruction_at(offsets: list[int], offset: int) -> int:
    return offsets[bisect_right(offsets, offset) - 1]  # a frame may point into an inline cache


@lru_cache(256)
def _leading_to(code: CodeType, target: int) -> tuple[list[int], set[int]]:
    """The offsets of all instructions, and of those after which `target` can still run."""
    bytecode = dis.Bytecode(code)
    instructions, comes_from = list(bytecode), defaultdict[int, list[int]](list)
    offsets = [instruction.offset for instruction in instructions]
    for instruction, following in pairwise(instructions):
        if not instruction.opname.startswith(_NEVER_FALL_THROUGH):
            comes_from[following.offset].append(instruction.offset)
    for jump in (instruction for instruction in instructions if instruction.opcode in _JUMPS):
        comes_from[jump.argval].append(jump.offset)
    for handler in getattr(bytecode, "exception_entries", ()):  # Python 3.10 has jumps instead
        comes_from[handler.target].append(handler.start)
    leading, waiting = set[int](), [_instruction_at(offsets, target)]
    while waiting:
        earlier = set(comes_from[waiting.pop()]) - leading
        leading |= earlier
        waiting += earlier
    return offsets, leading
