"""Keeps Ctrl-C from being lost.

Python raises KeyboardInterrupt wherever the main thread happens to be. A finaliser, a fork hook or
a library's own error handling swallows it, so each one is noted, and raised again.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]


@dataclass
class _State(threading.local):
    raised: BaseException | None = None
    is_deferring: bool = False
    deferred: list[Callable[[], Any]] = field(default_factory=list)


_state = _State()


@contextmanager
def hearing_interrupts() -> Iterator[None]:
    """At the end of this block, raise again any interrupt that a signal handler raised in it."""
    wrapped = {}
    try:
        for number, handler in _handlers():
            wrapped[number] = handler, partial(_handle, handler)
            signal.signal(number, wrapped[number][1])
        yield
    finally:
        for number, (handler, wrapper) in wrapped.items():
            if signal.getsignal(number) is wrapper:  # else the user's code has set another
                signal.signal(number, handler)
        interrupt, _state.raised = _state.raised, None
        if interrupt:
            raise interrupt


def raise_if_interrupted() -> None:
    """Raise an interrupt again, if something has swallowed it."""
    if _state.raised:
        raise _state.raised


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Run signal handlers only after this block, which must not be left half done."""
    _state.is_deferring = True
    try:
        yield
    finally:
        _state.is_deferring = False
        while _state.deferred:
            _state.deferred.pop(0)()


def _handlers() -> Iterator[tuple[int, Handler]]:
    """Yield the handlers that are written in Python. They only ever run in the main thread."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                yield number, handler


def _handle(handler: Handler, number: int, frame: FrameType | None) -> None:
    if _state.is_deferring:
        _state.deferred.append(partial(_handle, handler, number, frame))
        return
    try:
        handler(number, frame)
    except Exception:
        raise  # the user's own code may mean to catch that
    except BaseException as interrupt:
        _state.raised = interrupt
        raise
