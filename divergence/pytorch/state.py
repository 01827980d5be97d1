"""Undoes what a forward pass does to the user's module and random state, and nothing else.

Another thread may load weights or draw numbers meanwhile, and a snapshot cannot tell who changed
what. So if there was another thread, the run is rehearsed: made again from the same state, alone.
Only what changes in the rehearsal is undone.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from divergence.errors import CrashError
from divergence.pytorch.fork import can_fork, in_fork
from divergence.pytorch.private import mode_restorer
from divergence.pytorch.snapshot import Snapshot
from divergence.random_state import gpu_kinds_in_use
from divergence.safety import undoing

_PATIENCE_SECONDS, _SLOWER = 10, 4  # after which a rehearsal counts as hung

# Two calls must not take each other's experiments for the state to restore.
_one_at_a_time = threading.RLock()
_rehearsed: ContextVar[set[str] | None] = ContextVar("rehearsed", default=None)


class Keeper:
    """Restores one module after each run.

    Rehearsals run in a fork, except with compiled code or a GPU, which do not work in one.
    """

    def __init__(self, module: torch.nn.Module, *, is_compiled: bool) -> None:
        self._module = module
        # Some backends of torch.compile give up under any mode, and run the code uncompiled.
        self._can_guard = not is_compiled
        self._forks = can_fork() and not is_compiled
        self._own: set[str] = set()  # what a run is known to change

    @contextmanager
    def preserving(self, again: Callable[[], object] | None) -> Iterator[Snapshot]:
        """Undo all that this block does to the module, to torch's modes and to the random state.

        `again` does what the block does. Without it, every change is taken for the block's.
        """
        with _one_at_a_time, undoing(mode_restorer()), _other_threads() as were_there_any:
            snapshot = self._snapshot()
            with undoing(snapshot.restore):
                start = time.monotonic()
                try:
                    yield snapshot
                finally:
                    if (rehearsed := _rehearsed.get()) is not None:
                        rehearsed |= snapshot.changed()
                    elif again and were_there_any():
                        self._spare_others(snapshot, again, time.monotonic() - start)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._module, can_guard=self._can_guard)

    def _spare_others(self, snapshot: Snapshot, again: Callable[[], object], took: float) -> None:
        """Keep other threads' changes: the snapshot accepts all that a rehearsal does not make."""
        changed = snapshot.changed()
        if not changed <= self._own:
            try:
                self._own |= self._alone(partial(_rehearse, snapshot, again), took)
            except CrashError:  # a lock that another thread held stays locked in a fork
                self._own |= changed
        snapshot.accept(changed - self._own)

    def _alone(self, rehearse: Callable[[], set[str]], took: float) -> Any:
        if self._forks and not gpu_kinds_in_use():
            on_one_thread = took * torch.get_num_threads()
            return in_fork(rehearse, math.ceil(_PATIENCE_SECONDS + _SLOWER * on_one_thread))
        with undoing(self._snapshot().restore):
            return rehearse()


def _rehearse(snapshot: Snapshot, again: Callable[[], object]) -> set[str]:
    """Return what a run from the snapshot's state changes."""
    changed: set[str] = set()
    token = _rehearsed.set(changed)
    try:
        snapshot.restore()
        with suppress(Exception):  # the run itself has raised that too
            again()
    finally:
        _rehearsed.reset(token)
    return changed


@contextmanager
def _other_threads() -> Iterator[Callable[[], bool]]:
    """Give a function that tells whether any other thread has been alive since the block began."""
    seen, profiler = [threading.active_count() > 1], threading.getprofile()

    def on_start(*_: Any) -> None:
        seen.append(True)
        sys.setprofile(profiler)

    with undoing(partial(threading.setprofile, profiler)):
        threading.setprofile(on_start)  # which only a new thread runs
        yield lambda: any(seen)


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Switch to eval mode for an experiment, without calling the user's own `train()`."""
    with _one_at_a_time:
        training = [each for each in module.modules() if getattr(each, "training", False)]

        def set_training(mode: bool) -> None:
            for each in training:
                each.training = mode

        with undoing(partial(set_training, True)):
            set_training(False)
            yield
