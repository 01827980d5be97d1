"""Finds the line of the user's own code that a call comes from."""

import linecache
import os
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import FrameType

from divergence.program.program import Source

_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_RUNTIMES = ("torch", "onnxruntime")


def calling_line(outermost: FrameType | None = None) -> Source | None:
    """Return the innermost line that is in no installed library.

    Frames from `outermost` outwards are ignored. If all the others are in libraries, return the
    innermost line outside PyTorch, ONNX Runtime and this package.
    """
    in_library = None
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not outermost:
        file = frame.f_code.co_filename
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if file.startswith(_OURS) or package in _RUNTIMES:
            pass
        elif _is_installed(file, package):
            in_library = in_library or source_of(frame)
        elif not file.startswith((_STANDARD, "<frozen")):
            return source_of(frame)
        frame = frame.f_back
    return in_library


def source_of(frame: FrameType) -> Source:
    file = frame.f_code.co_filename
    return Source(
        file, frame.f_lineno, linecache.getline(file, frame.f_lineno, frame.f_globals).strip()
    )


@lru_cache(maxsize=1024)
def _is_installed(file: str, package: str) -> bool:
    """Tell whether a file's package lies in a folder that pip has installed into."""
    folders = Path(file).parents
    if any(each.name in ("site-packages", "dist-packages") for each in folders):
        return True
    root = next((each.parent for each in folders if each.name == package), None)
    return root is not None and any(root.glob("*.dist-info"))
