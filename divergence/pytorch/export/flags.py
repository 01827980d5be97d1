"""Tells a module's own code that it is being exported, while it runs eagerly."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from divergence.program.program import Source
from divergence.pytorch.tracing.frames import is_users
from divergence.safety import undoing
from divergence.watching.lines import source_of

_FLAGS = (
    (torch.onnx, "is_in_onnx_export"),
    (torch.jit, "is_tracing"),
    (torch.compiler, "is_exporting"),
    (torch.compiler, "is_compiling"),
)


@contextmanager
def pretending_to_export(asked: dict[Source, str], only: Source | None = None) -> Iterator[None]:
    """Answer yes at every line, or `only` at one. `asked` gets each line, with the flag's name.

    torch's own code and other threads get the true answer.
    """
    thread = threading.get_ident()

    def answer(name: str, real: Callable[[], bool]) -> bool:
        caller = sys._getframe(1)
        if threading.get_ident() != thread or not is_users(caller):
            return real()
        asked[line := source_of(caller)] = name
        return only in (None, line) or real()

    with ExitStack() as stack:
        for owner, name in _FLAGS:
            if real := getattr(owner, name, None):
                stack.enter_context(undoing(partial(setattr, owner, name, real)))
                setattr(owner, name, partial(answer, f"{owner.__name__}.{name}", real))
        yield
