"""Sees the calls of modules, and leaves no mark on any of them.

A hook would be saved, copied and scripted with its module, and keeps some layers off their fast
path. But each call first asks its module for a compiled version of itself, so that attribute of
the base class is replaced for as long as anything watches.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from functools import partial, wraps
from types import FrameType, FunctionType
from typing import Any

import torch

from divergence.pytorch.calls import ModuleCall
from divergence.pytorch.private import COMPILED_CALL, EXPORTERS_WRAPPER, MODULE_CALL
from divergence.watching.patches import Patches, Replacement

ModuleWatcher = Callable[[ModuleCall], Any]


def watching_modules(watcher: ModuleWatcher) -> AbstractContextManager[None]:
    """Have `watcher` make each call of a module, in any thread."""
    return _PATCHES.used_by(watcher)


def watching_forward(
    classes: Collection[type], watcher: ModuleWatcher
) -> AbstractContextManager[None]:
    """Have `watcher` make each call of the `forward` that those classes define."""

    def watched(forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return _through(watcher, module, partial(forward, module), *args, **kwargs)

        return call

    replacements = [(each, "forward", watched(vars(each)["forward"])) for each in classes]
    return Patches[object](lambda: replacements).used_by(watcher)


def running_forward(outermost: FrameType | None) -> Iterator[tuple[torch.nn.Module, type]]:
    """Yield each module whose `forward` is among the callers, with the class that defines it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not outermost:
        module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(module, torch.nn.Module):
            owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
            if isinstance(vars(owner)["forward"], FunctionType):
                yield module, owner
        frame = frame.f_back


class _Watching:
    """Replaces `Module._compiled_call_impl`, to route each call through the watchers.

    It is a descriptor, because `torch.jit.script` would try to compile a property.
    """

    def __get__(self, module: torch.nn.Module | None, _: Any = None) -> Any:
        if module is None:
            return None
        compiled = module.__dict__.get(COMPILED_CALL)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return compiled  # an exporter's or a compiler's call is none of the user's
        if type(module).__name__ == EXPORTERS_WRAPPER:
            return compiled
        proceed = compiled or getattr(module, MODULE_CALL)
        for watcher in _PATCHES.users:
            proceed = partial(_through, watcher, module, proceed)
        return proceed

    def __set__(self, module: torch.nn.Module, compiled: Any) -> None:
        vars(module)[COMPILED_CALL] = compiled


def _through(
    watcher: ModuleWatcher, module: Any, proceed: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return watcher(ModuleCall(module, proceed, args, kwargs))


def _replacements() -> Iterator[Replacement]:
    yield torch.nn.Module, COMPILED_CALL, _Watching()


_PATCHES = Patches[ModuleWatcher](_replacements)
