"""Tells which program a thread is working for.

Work belongs to a program if the program's thread does it, or hands it over: to a thread that it
starts, to a `ThreadPoolExecutor`, through a `queue.Queue`, or to an asyncio task. All other work is
somebody else's, also in a pool that the program shares.
"""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from divergence.program.program import Source
from divergence.safety import undoing
from divergence.watching.lines import calling_line
from divergence.watching.patches import Patches, Replacement


@dataclass(frozen=True)
class Work:
    """What a thread is doing. `owner` stands for the program, and is None for anyone else."""

    owner: object = None
    start: FrameType | None = field(default=None, repr=False)  # the frame that calls the program
    handed_over_at: Source | None = None
    within: tuple[Any, ...] = ()  # modules under way that count as the program's own code
    inside: list[Any] | None = None  # the model being called, then its modules that are running

    def is_within(self, module: Any) -> bool:
        return any(each is module for each in self.within)

    def line(self) -> Source | None:
        """Return the user's line that the current call comes from."""
        return calling_line(self.start) or self.handed_over_at


_NOBODYS = Work()
_current: ContextVar[Work | None] = ContextVar("work", default=None)
_started: WeakKeyDictionary[threading.Thread, Work] = WeakKeyDictionary()
_taken: WeakKeyDictionary[threading.Thread, Work] = WeakKeyDictionary()  # from a queue, last
_queued: dict[tuple[int, int], Work] = {}  # by the identities of a queue and an item in it


def current_work() -> Work:
    if work := _current.get():
        return work
    thread = threading.current_thread()
    return _taken.get(thread) or _started.get(thread, _NOBODYS)


@contextmanager
def doing(work: Work) -> Iterator[None]:
    token = _current.set(work)
    try:
        yield
    finally:
        _current.reset(token)


def run_as(owner: object, program: Callable[[], Any]) -> Any:
    """Run a program, and have all the work that it does or hands over count as the owner's."""
    with _PATCHES.used_by(object()), undoing(partial(_current.set, _current.get())):
        _current.set(Work(owner, sys._getframe()))
        return program()


def forget(owner: object) -> None:
    """Forget which threads work for a program. Until then, that holds from run to run."""
    tables: tuple[Any, ...] = (_started, _taken, _queued)
    for table in tables:
        for key, work in list(table.items()):
            if work.owner is owner:
                table.pop(key, None)


def _handed_over() -> Work:
    work = current_work()
    return replace(work, start=None, handed_over_at=work.line()) if work.owner else _NOBODYS


def _starting(start: Callable[..., None]) -> Callable[..., None]:
    @wraps(start)
    def watched(thread: threading.Thread) -> None:
        if (work := _handed_over()).owner:
            _started[thread] = work
        start(thread)

    return watched


def _submitting(submit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(submit)
    def watched(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        work = _handed_over()

        def task() -> Any:
            with doing(work):
                return function(*args, **kwargs)

        return submit(pool, task)

    return watched


def _putting(put: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def watched(line: Any, item: Any) -> None:
        if (work := _handed_over()).owner:
            _queued[id(line), id(item)] = work
        put(line, item)

    return watched


def _getting(get: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def watched(line: Any) -> Any:
        item, thread = get(line), threading.current_thread()
        if work := _queued.pop((id(line), id(item)), None):
            _taken[thread] = work
        else:
            _taken.pop(thread, None)
        return item

    return watched


def _replacements() -> Iterator[Replacement]:
    yield threading.Thread, "start", _starting(threading.Thread.start)
    yield ThreadPoolExecutor, "submit", _submitting(ThreadPoolExecutor.submit)
    # Patch the hooks `_put` and `_get`: a waiting worker is inside `get` already, and has yet to
    # call `_get`.
    for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
        yield kind, "_put", _putting(vars(kind)["_put"])
        yield kind, "_get", _getting(vars(kind)["_get"])


_PATCHES = Patches[object](_replacements)
