"""Hands freed memory back to the system while tensors stream past.

glibc may not reuse a freed tensor's block once a fingerprint has been allocated beside it, and
would then keep the pages of every tensor in a run. But pages that are handed back cost more to get
again than most ops take, so that is done only once the process has really grown.
"""

import ctypes
import math
import mmap
import sys
from contextlib import suppress
from pathlib import Path

_EVERY = 64 << 20  # bytes of tensors between two looks at the process's size
_GROWTH = 512 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_since = 0
_smallest = math.inf  # the smallest resident size since the last trim


def allocated(size: int) -> None:
    """Note that a short-lived tensor of `size` bytes was made."""
    global _since, _smallest
    _since += size
    if not _trim or _since < _EVERY:
        return
    _since, resident = 0, _resident()
    _smallest = min(_smallest, resident)
    if resident >= _smallest + _GROWTH:
        _trim(0)
        _smallest = _resident()


def _resident() -> float:
    """Return the process's size, or infinity where that is hidden, so that it is always trimmed."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return math.inf
