"""The progress of one call: a bar for the user, a DEBUG log, its sessions and its time limit."""

import logging
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from numbers import Real
from typing import Any

from divergence.dialect import option_with
from divergence.errors import DivergenceError, OutOfTime
from divergence.interrupts import raise_if_interrupted

log = logging.getLogger("divergence")


class Tracker:
    def __init__(self, bar: Any = None, time_limit: float | None = None) -> None:
        self.sessions = 0
        self.time_limit = time_limit
        self.not_reached: list[str] = []  # the work that the time limit cut short
        self._deadline = time.monotonic() + (time_limit or math.inf)
        self._bar = bar
        self._task = bar.add_task("Loading both sides", total=None) if bar else None

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def lift_time_limit(self) -> None:
        """Remove the deadline, for work without which there would be no result."""
        self._deadline = math.inf

    def check_time(self) -> None:
        """Raise if the work must stop: the time limit has passed, or Ctrl-C was pressed."""
        raise_if_interrupted()
        if self.is_out_of_time:
            raise OutOfTime

    def begin(self, description: str, total: int | None = None) -> None:
        log.debug("%s", description, stacklevel=2)
        if self._bar:
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(description, total=total)

    def count_session(self, label: str, nodes: Sequence[Any], *, part: bool) -> None:
        """Log a session. The report counts only those of a whole model."""
        self.sessions += not part
        what = nodes[0].op_type if len(nodes) == 1 else f"{len(nodes)} nodes"
        log.debug("session on %s: %s%s", label, "" if part else "a whole model of ", what)

    def reach(self, done: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=done)


_current: ContextVar[Tracker | None] = ContextVar("tracker", default=None)


def tracker() -> Tracker:
    return _current.get() or Tracker()


@contextmanager
def tracking(show: bool | None, time_limit: float | None = None) -> Iterator[Tracker]:
    """Make a new tracker the current one during this block.

    `show=None` draws a bar only on a terminal or in a notebook.
    """
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
        raise DivergenceError(
            f"{option_with('time_limit', time_limit)} is not usable. Give seconds, or omit it."
        )
    if show is None:
        show = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    bar = _bar() if show else None
    current = Tracker(bar, time_limit)
    token = _current.set(current)
    try:
        with bar or nullcontext():
            yield current
    finally:
        _current.reset(token)


@contextmanager
def within_time(work: str) -> Iterator[None]:
    """Go on after this block if the time limit passes in it, and note what was not finished."""
    try:
        yield
    except OutOfTime:
        log.debug("out of time while %s", work)
        tracker().not_reached.append(work)


def _bar() -> Any:
    from importlib.util import find_spec

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if console.is_jupyter and not find_spec("ipywidgets"):
        # rich would only warn. Notebooks honour carriage returns, which is all a bar needs.
        console = Console(stderr=True, force_jupyter=False, force_terminal=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    )
