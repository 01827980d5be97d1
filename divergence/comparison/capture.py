"""Copies the calls that somebody else's loop makes of a module or a session."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, overload

from divergence.numerics.values import size_of
from divergence.safety import describe_error
from divergence.watching.call import LiveCall
from divergence.watching.sessions import PlainCall, watching_sessions


class Calls(Sequence[Any]):
    """What `capture` gives: each call's arguments, in order, to pass as `samples=`.

    Attributes:
        left_out: The number of later calls that were not kept, once `max_bytes` was reached or
            a call could not be copied.
    """

    def __init__(self, max_bytes: float) -> None:
        self._samples: list[Any] = []
        self._room = max_bytes
        self.left_out = 0
        self._why_left_out = "max_bytes was reached"

    def __len__(self) -> int:
        return len(self._samples)

    @overload
    def __getitem__(self, at: int) -> Any: ...
    @overload
    def __getitem__(self, at: slice) -> list[Any]: ...
    def __getitem__(self, at: int | slice) -> Any:
        return self._samples[at]

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._samples))  # comparing them inside the block makes more calls

    def __repr__(self) -> str:
        return f"<{len(self)} captured calls, and {self.left_out} left out>"

    def _add(self, size: Callable[[], int], copied: Callable[[], Any]) -> None:
        """Copy a call, unless one was left out already: a sample's index must equal its step."""
        if not self.left_out:
            try:
                self._room -= size()
                if self._room >= 0:
                    self._samples.append(copied())
                    return
            except Exception as error:  # the user's own call must go on
                self._why_left_out = f"one could not be copied ({describe_error(error)})"
        self.left_out += 1


def calls_of_session(session: Any, calls: Calls) -> AbstractContextManager[None]:
    def copying(call: LiveCall) -> Any:
        if call.model is session:
            calls._add(lambda: size_of(list(call.inputs().values())), lambda: _feeds(call))
        return call.run()

    return watching_sessions(copying)


def _feeds(call: LiveCall) -> dict[str, Any]:
    if isinstance(call, PlainCall):
        return copy.deepcopy(call.feeds)
    if unread := call.unread():
        raise ValueError(f"input {unread[0]!r} is no plain tensor, or was bound before the block")
    return copy.deepcopy(call.inputs())
