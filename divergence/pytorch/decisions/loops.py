"""Tells whether code runs inside a `while` loop, which need not end on an input that we made up."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

from divergence.pytorch.tracing.frames import is_users

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def may_be_in_while(frame: FrameType | None, outermost: CodeType) -> bool:
    """Tell whether user code has a `while` loop, in this frame or a caller below `outermost`."""
    while frame and frame.f_code is not outermost:
        if _has_while(frame.f_code) and is_users(frame):
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=1024)
def _has_while(code: CodeType) -> bool:
    """Tell from its bytecode whether a function has a `while` loop.

    A `for` loop jumps back to where it takes the next item, and a `while` loop elsewhere.
    """
    steps = list(dis.get_instructions(code))
    for jump in steps:
        if jump.opcode in _JUMPS and jump.argval < jump.offset:
            later = (step.opname for step in steps if step.offset >= jump.argval)
            if next(name for name in later if name != "EXTENDED_ARG") != "FOR_ITER":
                return True
    return False
