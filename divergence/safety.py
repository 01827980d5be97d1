"""What every public call promises: it undoes its changes, and raises no error but its own."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from divergence.errors import DivergenceError, MachineError, OutOfTime, first_line

Undo = Callable[[], object]
_T = TypeVar("_T")


@dataclass
class _Call:
    pending: list[Undo] = field(default_factory=list)
    users_errors: list[Exception] = field(default_factory=list)


_current: ContextVar[_Call | None] = ContextVar("call", default=None)


@contextmanager
def public_call() -> Iterator[None]:
    """Finish any undoing that Ctrl-C cut short, and turn every stray error into one of ours."""
    token = _current.set(call := _Call())
    try:
        yield
    except OutOfTime:
        raise DivergenceError(
            "The time limit passed before both sides had run once, so there is no verdict. Raise "
            "time_limit, or check the graph for a Loop that never ends."
        ) from None
    except MemoryError as error:
        raise MachineError("The process ran out of memory. Use smaller inputs.") from error
    except Exception as error:
        if isinstance(error, DivergenceError) or error in call.users_errors:
            raise
        raise DivergenceError(
            f"These sides or inputs could not be handled: {describe_error(error)}. Try plain dense "
            "tensors, and please report this with its traceback."
        ) from error
    finally:
        while call.pending:
            call.pending.pop()()
        _current.reset(token)


@contextmanager
def undoing(undo: Undo) -> Iterator[None]:
    """Run `undo` after the block. It runs again if it is interrupted, so that must be harmless."""
    pending, entry = (_current.get() or _Call()).pending, partial(undo)
    pending.append(entry)
    try:
        yield
    finally:
        # An interrupt may have skipped an inner block's undoing, which must come first.
        while entry in pending:
            pending[-1]()
            pending.pop()


def undo_at_end(undo: Undo) -> None:
    (_current.get() or _Call()).pending.append(undo)


@contextmanager
def users_code() -> Iterator[None]:
    """An error in this block is the user's own, and reaches them as it is."""
    try:
        yield
    except Exception as error:
        (_current.get() or _Call()).users_errors.append(error)
        raise


@contextmanager
def ignoring_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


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
