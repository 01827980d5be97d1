"""Copies the arguments of a module's calls, before the module can change them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from divergence.pytorch.calls import ModuleCall
from divergence.pytorch.private import is_wrapped, uncompiled
from divergence.pytorch.watching import watching_modules

Add = Callable[[Callable[[], int], Callable[[], Any]], None]


def calls_of_module(module: torch.nn.Module, add: Add) -> AbstractContextManager[None]:
    """Call `add` before each call of `module` in this block.

    `add` gets two functions for each call: one gives its size in bytes, and one copies it.
    """

    def copying(call: ModuleCall) -> Any:
        if call.model is module or uncompiled(call.model) is module:
            add(
                lambda: call.arguments.nbytes,
                lambda: call.arguments.rebuilt(_copied).as_sample(),
            )
        return call.run()

    return watching_modules(copying)


def _copied(leaf: Any) -> Any:
    if not torch.is_tensor(leaf):
        return leaf.copy()
    if is_wrapped(leaf):
        raise ValueError("a tensor inside vmap or grad has no values of its own")
    with torch.inference_mode(False):  # such a tensor could not be used outside of that mode
        return leaf.detach().clone()
