"""Records a `Read` whenever Python compares or converts a data-dependent size (a count).

A tracer follows such a size through tensor ops. It freezes only what Python compares or converts.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from divergence.pytorch.decisions import numbers
from divergence.pytorch.decisions.counts import Counts
from divergence.pytorch.decisions.numbers import watched
from divergence.pytorch.tracing.frames import frame_outside, is_users, loses_sizes


class CountReads:
    """Listens to the counts of a traced run.

    `read` records a value that Python took, and returns the one that it is to go on with.
    """

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read: Callable[[Any], Any] | None = read
        self._thread = threading.get_ident()
        self.counts = Counts()

    @property
    def is_done(self) -> bool:
        return self._read is None or self._thread != threading.get_ident()

    def finish(self) -> None:
        self._read = None

    def sizes(self, query: str, tensor: torch.Tensor, result: Any) -> Any:
        """Return the answer to a query of a tensor's size, with each count in it watched."""
        if not self.counts.of(tensor):
            return result
        if isinstance(result, torch.Size):
            return torch.Size([self.sizes(query, tensor, size) for size in result])
        if not self.counts.is_count(query, tensor, result):
            return result
        return watched(self._recorded(result) if loses_sizes(query) else result, self)

    def note_call(self, name: str, args: Any, kwargs: Any, results: list[torch.Tensor]) -> None:
        if name == "unbind" and args and len(results) in self.counts.of(args[0]):
            self._recorded(len(results))  # a `for` loop over a tensor calls unbind
        self.counts.note_call(name, args, kwargs, results)

    def decided(self, outcome: bool | int, level: float, goal: float, inputs: Any) -> Any:
        return self.converted(outcome, inputs) if isinstance(outcome, bool) else outcome

    def converted(self, value: float, inputs: Any) -> Any:
        """Record a count that the user's code converted. Ignore torch's own size checks."""
        is_theirs = is_users(frame_outside(numbers.__file__, __file__))
        return self._recorded(value) if is_theirs else value

    def _recorded(self, value: Any) -> Any:
        return self._read(value) if self._read and not self.is_done else value
