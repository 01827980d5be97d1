"""Keeps a call from setting off a full garbage collection.

Importing torch and transformers leaves one nearly due. It walks all of their objects, frees nothing
of ours, and takes as long as running ResNet-50 several times.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 400  # collections of the middle generation; a long call still gets a full one

_lock = threading.Lock()
_calls: set[object] = set()
_users_threshold = 0


@contextmanager
def fewer_full_collections() -> Iterator[None]:
    """Raise the threshold for a full garbage collection during this block.

    The user's threshold is put back once the last call, of any thread, has ended.
    """
    global _users_threshold
    call = object()
    try:
        with _lock:
            young, middle, old = gc.get_threshold()
            if not _calls:
                _users_threshold = old
            _calls.add(call)
            gc.set_threshold(young, middle, max(old, _RARELY))
        yield
    finally:
        with _lock:
            is_last = _calls == {call}
            _calls.discard(call)
            if is_last:
                gc.set_threshold(*gc.get_threshold()[:2], _users_threshold)
