"""What every public call promises: it undoes its changes, and raises no error but its own."""

import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar, cast

from divergence.collector import fewer_full_collections
from divergence.dialect import option
from divergence.errors import DivergenceError, MachineError, OutOfTime, first_line
from divergence.interrupts import hearing_interrupts

Undo = Callable[[], object]
_T = TypeVar("_T")


_pending: ContextVar[list[Undo]] = ContextVar("pending")  # what the running call has yet to undo
_USERS_MARK = "_raised_by_users_code"


@contextmanager
def public_call() -> Iterator[None]:
    """Finish any undoing that Ctrl-C cut short, and turn every stray error into one of ours."""
    pending: list[Undo] = []
    token = _pending.set(pending)
    try:
        with hearing_interrupts(), fewer_full_collections():
            yield
    except OutOfTime:
        raise DivergenceError(
            "The time limit passed before both sides had run once, so there is no verdict. Raise "
            f"{option('time_limit')}, or check the graph for a Loop that never ends."
        ) from None
    except MemoryError as error:
        raise MachineError("The process ran out of memory. Use smaller inputs.") from error
    except Exception as error:
        if isinstance(error, DivergenceError) or is_users_error(error):
            raise
        raise DivergenceError(
            f"These sides or inputs could not be handled: {describe_error(error)}. Try plain dense "
            "tensors, and please report this with its traceback."
        ) from error
    finally:
        while pending:
            pending.pop()()
        _pending.reset(token)


@contextmanager
def undoing(undo: Undo) -> Iterator[None]:
    """Run `undo` after the block. It runs again if it is interrupted, so that must be harmless."""
    pending, entry = _pending.get([]), partial(undo)
    pending.append(entry)
    try:
        yield
    finally:
        # An interrupt may have skipped an inner block's undoing, which must come first.
        while entry in pending:
            pending[-1]()
            pending.pop()


def undo_at_end(undo: Undo) -> None:
    _pending.get([]).append(undo)


@contextmanager
def users_code() -> Iterator[None]:
    """Mark errors raised in this block as the user's own, so that they are not wrapped."""
    try:
        yield
    except Exception as error:
        vars(error)[_USERS_MARK] = True
        raise


def is_users_error(error: BaseException) -> bool:
    return _USERS_MARK in vars(error)


@contextmanager
def ignoring_warnings(pattern: str = "") -> Iterator[None]:
    """Ignore this thread's warnings, or those that start with a pattern.

    `warnings.catch_warnings` would put back the whole list, and so undo other threads' changes.
    """
    filters, matcher = cast("list[Any]", warnings.filters), _InThisThread(pattern)
    entry = "ignore", matcher, Warning, None, 0

    def remove() -> None:
        matcher.thread = None  # another thread's `catch_warnings` may have copied the entry
        with suppress(ValueError):
            filters.remove(entry)

    with undoing(remove):
        filters.insert(0, entry)
        yield


class _InThisThread:
    """Replaces a warning filter's message pattern, and matches only in the thread that made it."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread and bool(re.match(self.pattern, message))


def module_command(name: str) -> list[str]:
    """Return `python -m name`, without the working folder on the path.

    A stray onnx.py there would shadow the real package, and Python 3.10 has no `-P`.
    """
    start = "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    return [sys.executable, "-c", f"{start}runpy.run_module({name!r}, None, '__main__', True)"]


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error, 200).rstrip('.')}"


def attempt(experiment: Callable[[], _T]) -> _T | None:
    """Return an experiment's result, or None if it raised. A fault of the machine still raises."""
    try:
        return experiment()
    except (MachineError, MemoryError):
        raise
    except Exception:
        logging.getLogger("divergence").debug("an experiment could not run", exc_info=True)
        return None
