"""Sees the calls of modules, and leaves no mark on any of them.

A hook would be saved, copied and scripted with its module, and keeps some layers off their fast
path. But each call first asks its module for a compiled version of itself, so that attribute of
the base class is replaced for as long as anything watches.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from divergence.pytorch.private import COMPILED_CALL, MODULE_CALL

Watcher = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], None]

_watchers: list[Watcher] = []
_changing = threading.Lock()


@contextmanager
def watching_calls(watcher: Watcher) -> Iterator[None]:
    """Tell `watcher` of each module call, in any thread, before it is made."""
    try:
        with _changing:
            _watchers.append(watcher)
            setattr(torch.nn.Module, COMPILED_CALL, _Watching())
        yield
    finally:
        with _changing:
            _watchers[:] = [each for each in _watchers if each is not watcher]
            if not _watchers:
                setattr(torch.nn.Module, COMPILED_CALL, None)


class _Watching:
    """Stands in for that attribute. `torch.jit.script` would try to compile a property."""

    def __get__(self, module: torch.nn.Module | None, _: Any = None) -> Any:
        if module is None:
            return None
        compiled = module.__dict__.get(COMPILED_CALL)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return compiled  # an exporter's or a compiler's call is none of the user's
        return partial(_watched, module, compiled or getattr(module, MODULE_CALL))

    def __set__(self, module: torch.nn.Module, compiled: Any) -> None:
        vars(module)[COMPILED_CALL] = compiled


def _watched(module: torch.nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    for watcher in list(_watchers):
        watcher(module, args, kwargs)
    return call(*args, **kwargs)
