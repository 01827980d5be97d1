"""Copies the calls that somebody else's loop makes of a module or a session."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, overload

from divergence.numerics.values import size_of
from divergence.safety import describe_error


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
        """Keep only a run of first calls, so that a sample's position is its step."""
        if not self.left_out:
            try:
                self._room -= size()
                if self._room >= 0:
                    self._samples.append(copied())
                    return
            except Exception as error:  # the user's own call must go on
                self._why_left_out = f"one could not be copied ({describe_error(error)})"
        self.left_out += 1


@contextmanager
def calls_of_session(session: Any, calls: Calls) -> Iterator[None]:
    own, run, bound = dict(vars(session)), session.run, session.run_with_iobinding

    def capturing(output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        def feeds() -> dict[str, Any]:
            return {n: v.numpy() if hasattr(v, "numpy") else v for n, v in input_feed.items()}

        calls._add(lambda: size_of(list(feeds().values())), lambda: copy.deepcopy(feeds()))
        return run(output_names, input_feed, run_options)

    def passing(*args: Any, **kwargs: Any) -> Any:
        warnings.warn("A call through IO binding cannot be captured.", stacklevel=2)
        return bound(*args, **kwargs)

    shadows = {"run": capturing, "run_with_iobinding": passing}
    try:
        vars(session).update(shadows)
        yield
    finally:
        for name in shadows:
            vars(session).pop(name, None)
        vars(session).update({name: own[name] for name in shadows if name in own})
