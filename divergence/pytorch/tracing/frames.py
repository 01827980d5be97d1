"""Finds the line of the user's code that an op comes from."""

import os
import re
import sys
from types import CodeType, FrameType

import torch

from divergence.program.program import Source
from divergence.pytorch import adapted, backup, calls, capture, decisions, watching
from divergence.pytorch.private import MODULE_CALL
from divergence.watching.lines import source_of

_NOT_THEIRS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(decisions.__file__) + os.sep,
    adapted.__file__,
    backup.__file__,
    calls.__file__,
    capture.__file__,
    watching.__file__,
    "<eval_with_key>",
)
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")


def user_line(outermost: CodeType) -> Source | None:
    """Return the innermost line outside torch, looking no further out than `outermost`.

    Where the module's own code calls a library's function, such as `nms`, that call is the line.
    """
    found, frame = None, sys._getframe(1).f_back
    while frame and frame.f_code is not outermost:
        if is_users(frame):
            if not _INSTALLED.search(frame.f_code.co_filename):
                return source_of(frame)
            found = found or frame
        elif found and frame.f_code.co_name == MODULE_CALL:
            break  # the module itself is a library's
        frame = frame.f_back
    return source_of(found) if found else None


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_NOT_THEIRS)


def frame_outside(*files: str) -> FrameType:
    """Return the innermost frame that is in none of these files."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in files:
        frame = frame.f_back
    return frame


def loses_sizes(query: str) -> bool:
    """Tell whether a size is about to become a plain number, as `len()` and `range()` make it."""
    frame = sys._getframe(1)
    while frame.f_back and not is_users(frame):
        frame = frame.f_back
    return query == "__len__" or "range" in frame.f_code.co_names
