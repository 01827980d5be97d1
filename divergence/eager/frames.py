"""Finds the line of the user's code that an op comes from."""

from __future__ import annotations

import linecache
import os
import re
import sys
from types import CodeType, FrameType

import torch

from divergence.report.data import Source

_NOT_THEIRS = (
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(os.path.dirname(__file__), name) for name in ("trace.py", "state.py")),
    "<eval_with_key>",
)
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")


def user_line(outermost: CodeType) -> Source | None:
    """Return the innermost line outside torch, looking no further out than `outermost`.

    Where the module's own code calls a library's function, such as `nms`, that call is the line.
    """
    found, frame = None, sys._getframe(1).f_back
    while frame and frame.f_code is not outermost:
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THEIRS):
            if not _INSTALLED.search(file):
                return _source(frame)
            found = found or frame
        elif found and frame.f_code.co_name == "_call_impl":
            break  # the module itself is a library's
        frame = frame.f_back
    return _source(found) if found else None


def _source(frame: FrameType) -> Source:
    file = frame.f_code.co_filename
    return Source(
        file, frame.f_lineno, linecache.getline(file, frame.f_lineno, frame.f_globals).strip()
    )
